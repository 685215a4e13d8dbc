// Choosing a built-in codec at run time.
#pragma once

#include <quick_reduce/codec/fp.hpp>
#include <quick_reduce/codec/int.hpp>
#include <quick_reduce/core/error.hpp>

#include <algorithm>
#include <array>
#include <cctype>

QR_BEGIN_NAMESPACE

/// The most loss that a call may introduce.
enum class Level : u8 { kFp, kInt8, kInt6, kInt4 };

inline constexpr std::array kLevels{Level::kFp, Level::kInt8, Level::kInt6, Level::kInt4};

namespace detail {

/// Calls `visit(Codec{})` with the level's codec.
template <class Visit>
constexpr decltype(auto) with_codec(Level level, Visit visit) {
  switch (level) {
    case Level::kFp:
      return visit(Fp{});
    case Level::kInt8:
      return visit(Int<8>{});
    case Level::kInt6:
      return visit(Int<6>{});
    case Level::kInt4:
      return visit(Int<4>{});
  }
  throw Error(ErrorCode::kInvalidArgument, concat("level must be a Level, not ", static_cast<int>(level)));
}

}  // namespace detail

inline const char* to_string(Level level) {
  return detail::with_codec(level, [](auto codec) -> const char* { return decltype(codec)::kName; });
}

/// With scales.
template <class T>
double bits_per_value(Level level) {
  return detail::with_codec(level, [](auto codec) {
    using Codec = CodecFor<decltype(codec), T>;
    return 8.0 * Codec::kBytes / Codec::kValues;
  });
}

/// Takes a level's name in any case, with blanks around it or not.
inline Level parse_level(std::string_view text) {
  std::istringstream words{std::string(text)};
  std::string name;
  std::string extra;
  words >> name >> extra;
  for (char& letter : name) letter = static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
  std::string allowed;
  for (const Level level : kLevels) {
    if (name == to_string(level) && extra.empty()) return level;
    allowed += detail::concat(allowed.empty() ? "" : ", ", to_string(level));
  }
  throw Error(ErrorCode::kInvalidArgument,
              detail::concat("level must be one of ", allowed, ", not '", text, "'"));
}

QR_END_NAMESPACE
