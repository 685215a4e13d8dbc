// Packed arithmetic in portable C++. A "pair" is a word that holds two 16-bit lanes.
#pragma once

#include <quick_reduce/core/software_float.hpp>

#if defined(QR_BACKEND_HOST) && defined(__F16C__)
#include <immintrin.h>
#endif

QR_BEGIN_NAMESPACE
namespace arch {

/// The low lanes of `a` and `b`, as a pair.
QR_HOST_DEVICE u32 low_lanes(u32 a, u32 b) { return (a & 0xffffU) | b << 16U; }

QR_HOST_DEVICE u32 and_or(u32 word, u32 mask, u32 bits) { return (word & mask) | bits; }

#if defined(QR_BACKEND_HOST) && defined(__F16C__)
inline Float2 widen_fp16(u32 pair) {
  const __m128 wide = _mm_cvtph_ps(_mm_cvtsi32_si128(static_cast<int>(pair)));
  return {wide[0], wide[1]};
}

inline u32 narrow_fp16(Float2 v) {
  return _mm_cvtsi128_si32(_mm_cvtps_ph(_mm_setr_ps(v.x, v.y, 0, 0), _MM_FROUND_TO_NEAREST_INT));
}
#else
QR_HOST_DEVICE Float2 widen_fp16(u32 pair) {
  return {detail::fp16_to_float(pair), detail::fp16_to_float(pair >> 16U)};
}

QR_HOST_DEVICE u32 narrow_fp16(Float2 v) {
  return low_lanes(detail::float_to_fp16(v.x), detail::float_to_fp16(v.y));
}
#endif

/// `AnyNan` may be false for what was computed from bf16 values, whose NaNs have no payload in their low
/// half.
template <bool AnyNan>
QR_HOST_DEVICE u32 narrow_bf16(Float2 v) {
  return low_lanes(detail::float_to_bf16(v.x), detail::float_to_bf16(v.y));
}

template <class Lane, bool Largest>
QR_HOST_DEVICE u32 pick_lanes(u32 a, u32 b) {
  const bool low = (static_cast<Lane>(a) > static_cast<Lane>(b)) == Largest;
  const bool high = (static_cast<Lane>(a >> 16U) > static_cast<Lane>(b >> 16U)) == Largest;
  return low_lanes(low ? a : b, (high ? a : b) >> 16U);
}

QR_HOST_DEVICE u32 max_i16x2(u32 a, u32 b, u32 c) {
  return pick_lanes<std::int16_t, true>(pick_lanes<std::int16_t, true>(a, b), c);
}

QR_HOST_DEVICE u32 max_u16x2(u32 a, u32 b, u32 c) {
  return pick_lanes<u16, true>(pick_lanes<u16, true>(a, b), c);
}

/// Each signed lane clamped to [0, that lane of `top`].
QR_HOST_DEVICE u32 clamp_i16x2(u32 pair, u32 top) {
  return pick_lanes<std::int16_t, true>(pick_lanes<std::int16_t, false>(pair, top), 0);
}

/// clamp_i16x2() of the lanes' sums, which wrap.
QR_HOST_DEVICE u32 add_clamp_i16x2(u32 a, u32 b, u32 top) {
  return clamp_i16x2(low_lanes(a + b, (a >> 16U) + (b >> 16U)), top);
}

// fp32 is wide enough that a sum of fp16 values comes to no harm from being rounded twice.
QR_HOST_DEVICE u32 add_fp16x2(u32 a, u32 b) {
  const Float2 x = widen_fp16(a);
  const Float2 y = widen_fp16(b);
  return narrow_fp16({x.x + y.x, x.y + y.y});
}

QR_HOST_DEVICE u32 subtract_fp16x2(u32 a, u32 b) { return add_fp16x2(a, b ^ detail::twice(0x8000)); }

/// The low lane plus the high one, and the low lane minus the high one.
QR_HOST_DEVICE u32 sum_and_difference_fp16x2(u32 pair) {
  const Float2 two = widen_fp16(pair);
  return narrow_fp16({two.x + two.y, two.x - two.y});
}

/// a * b + c of fp16 values, rounded to odd so that rounding again to fp16 does not round twice.
QR_HOST_DEVICE float fma_to_odd(float a, float b, float c) {
  constexpr u64 kDropped = (u64{1} << 29U) - 1;
  const auto exact = detail::bit_cast<u64>(static_cast<double>(a) * b + c);
  return static_cast<float>(detail::bit_cast<double>((exact | ((exact & kDropped) + kDropped)) & ~kDropped));
}

QR_HOST_DEVICE u32 fma_fp16x2(u32 a, u32 b, u32 c) {
  const Float2 x = widen_fp16(a);
  const Float2 y = widen_fp16(b);
  const Float2 z = widen_fp16(c);
  return narrow_fp16({fma_to_odd(x.x, y.x, z.x), fma_to_odd(x.y, y.y, z.y)});
}

QR_HOST_DEVICE Float2 multiply(Float2 a, float b) { return {a.x * b, a.y * b}; }
QR_HOST_DEVICE Float2 fma(Float2 a, float b, float c) {
  return {__builtin_fmaf(a.x, b, c), __builtin_fmaf(a.y, b, c)};
}

/// Correctly rounded.
QR_HOST_DEVICE float reciprocal(float x) { return 1.0F / x; }

/// Additions that the compiler may fuse with a multiplication.
QR_HOST_DEVICE Float2 add_freely(Float2 a, Float2 b) { return {a.x + b.x, a.y + b.y}; }

/// Additions that the compiler may not reorder, even with fast math.
QR_HOST_DEVICE Float2 add(Float2 a, Float2 b) {
#if defined(__FAST_MATH__)
  const volatile float x = a.x + b.x;
  const volatile float y = a.y + b.y;
  return {x, y};
#else
  return add_freely(a, b);
#endif
}

/// If instructions for the float of this width and exponent bias exist, this also has `narrow` and `widen` as
/// in cast/minifloat.hpp. Unless it saturates, `narrow` is only for NaN and values within the format's range.
template <int Bits, int Bias>
struct MinifloatHardware {
  static constexpr bool kExists = false;
  static constexpr bool kSaturates = false;
};

}  // namespace arch
QR_END_NAMESPACE
