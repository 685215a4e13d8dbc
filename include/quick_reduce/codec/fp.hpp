// The exact codec: values travel in the tensor's own type.
#pragma once

#include <quick_reduce/codec/contract.hpp>

QR_BEGIN_NAMESPACE

template <class T, int N>
struct FpCodec {
  static constexpr const char* kName = "FP";
  static constexpr int kValues = N;
  static constexpr int kBytes = N * static_cast<int>(sizeof(T));
  static constexpr float kError = 0;

  template <class U>
  static QR_HOST_DEVICE Packet<kBytes> encode(const Values<U, N>& values) {
    return {convert<T>(values).words};
  }

  /// A lossless codec is never given a weight other than 1.
  static QR_HOST_DEVICE Values<T, N> decode(const Packet<kBytes>& packet, float /*weight*/ = 1) {
    return {packet.words};
  }
};

/// Adds the ranks in rank order in fp32 and rounds once.
struct Fp {
  static constexpr const char* kName = "FP";

  template <class T, class Cast, int Wanted>
  using For = FpCodec<T, detail::min(Wanted, 32 / static_cast<int>(sizeof(T)))>;
};

QR_END_NAMESPACE
