// What follows the all-reduce in a transformer layer: residual add and RMSNorm.
#pragma once

#include <quick_reduce/block/rows.hpp>
#include <quick_reduce/cast/minifloat.hpp>

QR_BEGIN_NAMESPACE

enum class Fp8Format : u8 {
  kE4m3,      ///< OCP's, up to 448.
  kE4m3Fnuz,  ///< gfx942's, up to 240.
};

/// For each of `tokens` contiguous rows of `hidden` values:
///
///   new_residual = sum of all ranks' input, rounded to T, + residual     rounded to T
///   y            = new_residual * weight / sqrt(mean(new_residual^2) + epsilon)     in fp32
///   output       = y                    rounded to T
///   fp8_output   = y / fp8_scale        with fp8_scale = max |y| / the format's largest value
///
/// `new_residual` and `output` may each be `input` or `residual`. A row whose sum of squares is not finite
/// gives NaN throughout y.
template <class T>
struct RmsNorm {
  static constexpr std::size_t kMaxHidden = 16384;

  std::size_t tokens = 0;
  std::size_t hidden = 0;
  const T* input = nullptr;
  const T* residual = nullptr;
  const T* weight = nullptr;  ///< `hidden` values.
  float epsilon = 1e-6F;
  T* new_residual = nullptr;
  T* output = nullptr;  ///< This, `fp8_output` or both.
  u8* fp8_output = nullptr;
  float* fp8_scales = nullptr;  ///< One for each token.
  Fp8Format fp8_format = Fp8Format::kE4m3;
};

namespace detail {

/// Finishes a block's rows as their sums arrive, `N` values for each thread.
template <class T, int N>
class NormEpilogue {
 public:
  using Values = quick_reduce::Values<T, N>;

  QR_DEVICE NormEpilogue(const RmsNorm<T>& norm, const Rows& rows, RowTeam<T, N>& team)
      : norm_(norm), rows_(rows), team_(team) {}

  /// All threads of the block call it together, for a group's parts in order. The last part is still in
  /// registers when the row is complete, and any others are read back.
  QR_DEVICE void operator()(int group, int part, const Values& sums, const Values& residual) const {
    Values values{};
    if (team_.has_packet(group, part)) {
      const auto span = team_.span(group, part);
      values =
          convert_back<T>(quick_reduce::Values<float, N>::from([&](int i) { return sums[i] + residual[i]; }));
      span.store(norm_.new_residual, values);
      values = span.trim(values);  // A codec may leave noise past the row's end.
    }
    const int last = rows_.parts - 1;
    if (part < last) return;
    if (last > 0) sync_block();

    // Down the parts to measure the row, and up again to write it.
    Float2 measure{0, 0};
    Factors factors{};
    QR_NO_UNROLL
    for (int turn = -last; turn <= last; ++turn) {
      part = turn < 0 ? -turn : turn;
      const bool exists = team_.has_packet(group, part);
      Values weights{};
      if (exists) {
        if (turn > -last) values = team_.span(group, part).load(norm_.new_residual);
        weights = Span<T, N>(team_.column(part), rows_.length).load(norm_.weight);
        if (turn <= 0) measure = include(measure, values, weights);
      }
      if (turn == 0) factors = factors_for(team_.combine(measure));
      if (turn >= 0 && exists) write(group, part, values, weights, factors);
    }
  }

  /// After a failure, so that the block's rows cannot pass for a result.
  QR_DEVICE void poison() const {
    const T nan = bit_cast<Array<T, 2>>(quick_reduce::Values<T, 2>::nans())[0];
    const u8 nan_code = norm_.fp8_format == Fp8Format::kE4m3 ? 0x7f : 0x80;
    QR_NO_UNROLL
    for (int group = 0; team_.has_group(group); ++group) {
      QR_NO_UNROLL
      for (int part = 0; team_.has_packet(group, part); ++part) {
        const auto span = team_.span(group, part);
        if (norm_.fp8_output != nullptr && team_.column(part) == 0)
          norm_.fp8_scales[team_.row(group)] = to_float(nan);
        QR_NO_UNROLL
        for (int i = 0; i < N && span.contains(i); ++i) {
          norm_.new_residual[span.index(i)] = nan;
          if (norm_.output != nullptr) norm_.output[span.index(i)] = nan;
          if (norm_.fp8_output != nullptr) norm_.fp8_output[span.index(i)] = nan_code;
        }
      }
    }
  }

 private:
  struct Factors {
    float inverse_rms;
    float fp8_scale;
  };

  /// x is the sum of squares, and y the largest weighted magnitude. Both kernels must get the same bits, so
  /// the compiler is left no choice of what to fuse.
  [[nodiscard]] QR_DEVICE Float2 include(Float2 measure, const Values& values, const Values& weights) const {
    Float2 squares{measure.x, 0};
    QR_UNROLL
    for (int i = 0; i < N / 2; ++i) {
      const Float2 two = values.pair(i);
      squares = {fmaf(two.x, two.x, squares.x), fmaf(two.y, two.y, squares.y)};
    }
    if (norm_.fp8_output != nullptr) {
      QR_UNROLL
      for (int i = 0; i < N; ++i) measure.y = fmaxf(measure.y, fabsf(values[i] * weights[i]));
    }
    return {squares.x + squares.y, measure.y};
  }

  [[nodiscard]] QR_DEVICE Factors factors_for(Float2 measure) const {
    constexpr float kLeastNormal = 0x1p-126F;
    const bool is_finite = (bit_cast<u32>(measure.x) & ~kSignBit) < kInfinityBits;
    const float mean = fmaf(measure.x, rows_.inverse_length, norm_.epsilon);
    const float inverse_rms = is_finite ? arch::reciprocal(sqrtf(mean)) : bit_cast<float>(0x7fc00000U);
    const float per_code = norm_.fp8_format == Fp8Format::kE4m3 ? 1 / E4m3::kLargest : 1 / E4m3Fnuz::kLargest;
    return {inverse_rms, max(measure.y * inverse_rms * per_code, kLeastNormal)};
  }

  QR_DEVICE void write(int group, int part, const Values& values, const Values& weights,
                       Factors factors) const {
    const auto span = team_.span(group, part);
    const auto normalized = quick_reduce::Values<float, N>::from(
        [&](int i) { return values[i] * weights[i] * factors.inverse_rms; });
    if (norm_.output != nullptr) span.store(norm_.output, convert_back<T>(normalized));
    if (norm_.fp8_output == nullptr) return;
    if (team_.column(part) == 0) norm_.fp8_scales[team_.row(group)] = factors.fp8_scale;
    const float factor = arch::reciprocal(factors.fp8_scale);
    span.store_bytes(norm_.fp8_output, norm_.fp8_format == Fp8Format::kE4m3
                                           ? narrow<E4m3>(normalized, factor)
                                           : narrow<E4m3Fnuz>(normalized, factor));
  }

  template <class Format>
  static QR_DEVICE Array<u32, N / 4> narrow(const quick_reduce::Values<float, N>& values, float factor) {
    Array<u32, N / 4> codes{};
    QR_UNROLL
    for (int i = 0; i < N / 2; ++i)
      codes[i / 2] |= Format::narrow(arch::multiply(values.pair(i), factor)) << (i % 2 * 16U);
    return codes;
  }

  const RmsNorm<T>& norm_;
  const Rows& rows_;
  RowTeam<T, N>& team_;
};

}  // namespace detail
QR_END_NAMESPACE
