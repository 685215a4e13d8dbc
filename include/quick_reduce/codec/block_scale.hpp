// The scale of a quantization block: its value of largest magnitude, negated and rounded to bf16.
#pragma once

#include <quick_reduce/cast/values.hpp>

QR_BEGIN_NAMESPACE
namespace detail {

/// The value of largest magnitude, with its sign. NaN beats infinity, which beats any finite value.
/// Read as integers, the signed maximum is the largest positive float and the unsigned one the most negative.
template <class T, int N>
QR_HOST_DEVICE float peak(const Values<T, N>& values) {
  u32 positive = values.words[0];
  u32 negative = values.words[0];
  const auto wins = [](u32 as_unsigned, u32 as_signed) {
    return static_cast<i32>(as_unsigned & ~kSignBit) >= static_cast<i32>(as_signed) ? as_unsigned : as_signed;
  };
  if constexpr (sizeof(T) == 4) {
    QR_UNROLL
    for (int i = 1; i < N; ++i) {
      positive = static_cast<u32>(max(static_cast<i32>(positive), static_cast<i32>(values.words[i])));
      negative = max(negative, values.words[i]);
    }
    return bit_cast<float>(wins(negative, positive));
  } else {
    QR_UNROLL
    for (int i = 1; i < N / 2; i += 2) {
      const u32 next = values.words[min(i + 1, N / 2 - 1)];
      positive = arch::max_i16x2(positive, values.words[i], next);
      negative = arch::max_u16x2(negative, values.words[i], next);
    }
    positive = arch::max_i16x2(positive, positive, positive << 16U);
    negative = arch::max_u16x2(negative, negative, negative << 16U);
    return Values<T, 2>{{wins(negative & 0xffff0000U, positive & 0xffff0000U)}}[1];
  }
}

class BlockScale {
 public:
  /// NaN if the block holds a value that is not finite in `Tensor`. Never rounded up beyond `Tensor`'s range.
  template <class Tensor, class U, int N>
  static QR_HOST_DEVICE BlockScale of(const Values<U, N>& values) {
    const auto bits = bit_cast<u32>(peak(values));
    const u32 size = bits & ~kSignBit;
    const auto largest = bit_cast<u32>(float{kLargest<Tensor>});
    const u32 rounded = min(round_bits(size, 16), largest) >> 16U;
    const u32 sign = rounded == 0 ? 0 : (~bits & kSignBit) >> 16U;
    return BlockScale(size > largest ? 0x7fffU : sign | rounded);
  }

  QR_HOST_DEVICE explicit BlockScale(u32 bits) : bits_(bits) {}

  [[nodiscard]] QR_HOST_DEVICE u32 bits() const { return bits_; }
  [[nodiscard]] QR_HOST_DEVICE float value() const { return bf16_to_float(bits_); }

  /// A power of two that brings the block to a magnitude of 2 to 4 (less for subnormals), where neither the
  /// reciprocal of its scale nor fp16 arithmetic can overflow.
  [[nodiscard]] QR_HOST_DEVICE float normalizer() const {
    return bit_cast<float>(kInfinityBits - max((bits_ << 16U) & kInfinityBits, 1U << 23U));
  }

  /// One over the normalized scale, or 0 for a block of zeros.
  [[nodiscard]] QR_HOST_DEVICE float normalized_inverse() const {
    return bits_ == 0 ? 0.0F : arch::reciprocal(value() * normalizer());
  }

 private:
  u32 bits_;
};

}  // namespace detail
QR_END_NAMESPACE
