// What a codec is. A codec turns one thread's block of values into a packet and back. It is a pure function,
// callable on host and device, and knows no rank, peer or flag.
//
//   struct MyCodec {
//     static constexpr const char* kName = "MINE";  // Ranks compare it.
//     static constexpr int kValues = 32;            // Values in a block: 8, 16, 32 or 64.
//     static constexpr int kBytes = 18;             // Bytes in a packet: even, at most 70.
//     static constexpr float kError = 0.125F;       // Largest error, over the block's largest magnitude.
//
//     template <class U>  // The tensor's type, or float for a sum.
//     static QR_HOST_DEVICE Packet<kBytes> encode(const Values<U, kValues>& values);
//     // The values times `weight`, a power of two up to 1 that keeps sums from overflowing.
//     static QR_HOST_DEVICE Values<float, kValues> decode(const Packet<kBytes>& packet, float weight);
//     // The block's largest magnitude, which tells overflow from quantization error. Not needed if kError is
//     0. static QR_HOST_DEVICE float magnitude(const Packet<kBytes>& packet);
//   };
//
// docs/codecs.md has the numerical rules.
#pragma once

#include <quick_reduce/cast/policy.hpp>
#include <quick_reduce/core/hash.hpp>

#include <utility>

QR_BEGIN_NAMESPACE

inline constexpr int kMaxPacketBytes = 70;

/// Only the first `Bytes` bytes travel. The rest of the last word must be zero.
template <int Bytes>
struct Packet {
  static constexpr int kWords = (Bytes + 3) / 4;

  Array<u32, kWords> words;
};

namespace detail {

template <class Codec, class T, class Cast, int Wanted, class = void>
struct Specialized {
  using Type = Codec;
};

template <class Codec, class T, class Cast, int Wanted>
struct Specialized<Codec, T, Cast, Wanted, std::void_t<typename Codec::template For<T, Cast, Wanted>>> {
  using Type = typename Codec::template For<T, Cast, Wanted>;
};

template <class Codec, class = void>
inline constexpr bool kHasMagnitude = false;

template <class Codec>
inline constexpr bool kHasMagnitude<Codec, std::void_t<decltype(Codec::magnitude(Packet<Codec::kBytes>{}))>> =
    true;

template <class Codec, class T, class = void>
inline constexpr bool kIsCodec = false;

template <class Codec, class T>
inline constexpr bool kIsCodec<
    Codec, T,
    std::void_t<
        decltype(hash_text(Codec::kName)), decltype(Codec::kError),
        decltype(Codec::encode(std::declval<Values<float, Codec::kValues>>())),
        decltype(Codec::decode(Packet<Codec::kBytes>{}, 1.0F).pair(0)),
        std::enable_if_t<std::is_same_v<decltype(Codec::encode(std::declval<Values<T, Codec::kValues>>())),
                                        Packet<Codec::kBytes>>>>> =
    Codec::kBytes % 2 == 0 && Codec::kBytes <= kMaxPacketBytes &&
    (Codec::kError == 0 || kHasMagnitude<Codec>);

template <class Codec, class T, class Cast, int Wanted>
struct Checked {
  using Type = typename Specialized<Codec, T, CastFor<T, Cast>, Wanted>::Type;
  static_assert(kIsCodec<Type, T>,
                "quick_reduce: a codec needs kName, kValues, an even kBytes up to 70, kError, "
                "encode(Values<U, kValues>) -> Packet<kBytes>, decode(Packet<kBytes>, float) -> Values "
                "and, if lossy, magnitude(Packet<kBytes>) -> float");
};

template <class Codec>
inline constexpr u64 kCodecId = hash(hash_text(Codec::kName), Codec::kValues, Codec::kBytes);

template <class Codec>
inline constexpr bool kIsLossless = Codec::kError == 0;

}  // namespace detail

/// The codec as the collectives use it for tensors of `T`. A codec that depends on the tensor type or the
/// cast policy, or that can follow the caller's wish for `Wanted` values in a block, says so with a member
/// `template <class T, class Cast, int Wanted> using For = ...`.
template <class Codec, class T, class Cast = NoCast, int Wanted = 32>
using CodecFor = typename detail::Checked<Codec, T, Cast, Wanted>::Type;

QR_END_NAMESPACE
