// Hadamard rotations of a block in packed fp16, and how a packet says which one it holds.
#pragma once

#include <quick_reduce/codec/block_scale.hpp>

QR_BEGIN_NAMESPACE
namespace detail {

using HalfBlock = Values<Half, 32>;

/// The 16-point transform of the even values and of the odd ones. Applied twice, it multiplies by 16.
QR_HOST_DEVICE void mix_words(HalfBlock& block) {
  QR_UNROLL
  for (int stage = 0; stage < 4; ++stage) {
    // Every stage has the same shape, and moves the next bit of the index into place.
    const HalfBlock before = block;
    QR_UNROLL
    for (int i = 0; i < 8; ++i) {
      block.words[2 * i] = arch::add_fp16x2(before.words[i], before.words[i + 8]);
      block.words[2 * i + 1] = arch::subtract_fp16x2(before.words[i], before.words[i + 8]);
    }
  }
}

/// The stage that makes mix_words() the 32-point transform.
QR_HOST_DEVICE void mix_lanes(HalfBlock& block) {
  QR_UNROLL
  for (u32& word : block.words.items) word = arch::sum_and_difference_fp16x2(word);
}

/// A block's scale and rotation in 16 bits.
///
/// An unrotated block has its bf16 scale as it is. Only outside 2^-63 to 2^65 must that scale be even, and
/// the odd patterns there are enough for rotated blocks, whose scales need just four bits of fraction.
class RotationTag {
 public:
  /// The bits at the end of a rotated block's bf16 scale that must be zero.
  static constexpr u32 kDroppedBits = 3;

  /// Moves an odd scale in the outer ranges one place inwards.
  static QR_HOST_DEVICE RotationTag unrotated(BlockScale scale) {
    const u32 bits = scale.bits();
    if (!RotationTag(bits).is_rotated()) return RotationTag(bits);
    return RotationTag((bits & kInner) == 0 ? bits + 1 : bits - 1);
  }

  static QR_HOST_DEVICE RotationTag rotated(BlockScale scale, bool whole) {
    const u32 fields = (scale.bits() & kSign) | (scale.bits() & ~kSign) >> 1U | (whole ? kWhole : 0) | kOdd;
    return RotationTag((fields - kTurn) & 0xffffU);
  }

  QR_HOST_DEVICE explicit RotationTag(u32 bits) : bits_(bits) {}

  [[nodiscard]] QR_HOST_DEVICE u32 bits() const { return bits_; }
  [[nodiscard]] QR_HOST_DEVICE bool is_rotated() const { return (fields() & (kInner | kOdd)) == kOdd; }
  /// Of a rotated block: whether it has the 32-point transform, or else the 16-point one.
  [[nodiscard]] QR_HOST_DEVICE bool is_whole() const { return (bits_ & kWhole) != 0; }

  [[nodiscard]] QR_HOST_DEVICE BlockScale scale() const {
    return BlockScale(is_rotated() ? (fields() & kSign) | (fields() & (kInner - 4)) << 1U : bits_);
  }

 private:
  static constexpr u32 kSign = 0x8000;
  static constexpr u32 kInner = 0x4000;
  static constexpr u32 kTurn = 0x2000;  ///< 64 binades. Adding it leaves kInner clear in both outer ranges.
  static constexpr u32 kWhole = 2;
  static constexpr u32 kOdd = 1;

  [[nodiscard]] QR_HOST_DEVICE u32 fields() const { return bits_ + kTurn; }

  u32 bits_;
};

}  // namespace detail
QR_END_NAMESPACE
