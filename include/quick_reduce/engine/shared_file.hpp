// A small file that several processes read and replace.
#pragma once

#include <quick_reduce/host/stamp.hpp>

#include <sys/file.h>

#include <array>
#include <cstdio>
#include <filesystem>
#include <optional>
#include <system_error>

QR_BEGIN_NAMESPACE
namespace detail {

struct CloseFile {
  void operator()(std::FILE* file) const { static_cast<void>(std::fclose(file)); }
};

using File = std::unique_ptr<std::FILE, CloseFile>;

inline void check_io(bool succeeded) {
  if (!succeeded) throw std::system_error(errno, std::generic_category());
}

inline File open_file(const std::filesystem::path& path, const char* mode) {
  File file(std::fopen(path.c_str(), mode));
  check_io(file != nullptr);
  return file;
}

/// Nothing if there is no such file. Throws std::system_error, also for what is not a small regular file.
inline std::optional<std::string> read_small_file(const std::filesystem::path& path) {
  constexpr std::size_t kMostBytes = 64U << 20U;
  if (!std::filesystem::exists(path)) return std::nullopt;
  if (std::filesystem::file_size(path) > kMostBytes)
    throw std::system_error(std::make_error_code(std::errc::file_too_large));
  const File file = open_file(path, "re");
  std::string text;
  std::array<char, 1U << 14U> block{};
  while (std::feof(file.get()) == 0) {
    text.append(block.data(), std::fread(block.data(), 1, block.size(), file.get()));
    check_io(std::ferror(file.get()) == 0);
  }
  return text;
}

/// Readers see the old text or the new, also after a crash.
inline void replace_file(const std::filesystem::path& path, const std::string& text) {
  const std::filesystem::path temporary = concat(path.string(), ".", random_id(), ".tmp");
  const File file = open_file(temporary, "wxe");
  try {
    check_io(std::fwrite(text.data(), 1, text.size(), file.get()) == text.size() &&
             std::fflush(file.get()) == 0 && fsync(fileno(file.get())) == 0);
    if (std::filesystem::exists(path))
      std::filesystem::permissions(temporary, std::filesystem::status(path).permissions());
    std::filesystem::rename(temporary, path);
  } catch (const std::system_error&) {
    static_cast<void>(std::remove(temporary.c_str()));
    throw;
  }
}

/// Keeps other writers in `directory` waiting while the result lives, where the file system has locks.
inline File lock_directory(const std::filesystem::path& directory) {
  File lock = open_file(directory, "re");
  flock(fileno(lock.get()), LOCK_EX);
  return lock;
}

}  // namespace detail
QR_END_NAMESPACE
