// The elements of a tensor that one thread turns into one packet.
#pragma once

#include <quick_reduce/arch/device.hpp>
#include <quick_reduce/cast/values.hpp>

QR_BEGIN_NAMESPACE

/// Tensors are shared out in windows of this many consecutive values.
inline constexpr int kWindow = 128;

/// `N` elements of a run: a tensor, one rank's piece, or a row. Load and store functors are given a span.
///
/// For a lossy codec they are consecutive, and form one quantization block. If `Interleaved`, the threads
/// that share a window take its 16-byte pieces in turn.
template <class T, int N, bool Interleaved>
class Span {
 public:
  using Values = quick_reduce::Values<T, N>;
  static constexpr int kSize = N;
  static constexpr int kLanes = kWindow / N;

  /// The span that starts at element `first`, in a run of elements that ends before `end`.
  QR_HOST_DEVICE Span(i64 first, i64 end) : first_(first), room_(end - first) {}

  /// Where the span of a run's `packet`-th packet starts.
  static QR_HOST_DEVICE i64 start_of(u64 packet) {
    return static_cast<i64>(packet / kLanes * kWindow + packet % kLanes * (Interleaved ? kPiece : N));
  }

  /// Where value `i` lies in the tensor.
  [[nodiscard]] QR_HOST_DEVICE i64 index(int i) const { return first_ + offset(i); }
  /// False past the tensor's end. Such values must load as zero and must not be stored.
  [[nodiscard]] QR_HOST_DEVICE bool contains(int i) const { return offset(i) < room_; }

  /// `tensor` needs only the alignment of its elements.
  [[nodiscard]] QR_DEVICE Values load(const T* tensor) const {
    const T* from = tensor + first_;
    if (QR_RARELY(!contains(N - 1) || !is_aligned(from))) {
      const bool has_margins = first_ >= kPiece && offset(N - 1) + kPiece < room_;
      return arch::kAlignmentMatters && has_margins ? load_pieces<false>(from) : load_ragged(from);
    }
    return load_pieces<true>(from);
  }

  QR_DEVICE void store(T* tensor, const Values& values) const {
    T* to = tensor + first_;
    if (QR_RARELY(!contains(N - 1) || !is_aligned(to))) {
      arch::kAlignmentMatters&& contains(N - 1) ? store_pieces<false>(to, values) : store_ragged(to, values);
    } else {
      store_pieces<true>(to, values);
    }
  }

 private:
  static constexpr int kPiece = sizeof(Vector) / sizeof(T);
  static constexpr int kPieces = N / kPiece;
  static constexpr int kTogether = Interleaved ? 1 : kPieces;  ///< Pieces that are adjacent.
  using Pieces = Array<Array<Vector, kTogether>, kPieces / kTogether>;
  static constexpr int kPerWord = sizeof(u32) / sizeof(T);
  static_assert(N % kPiece == 0 && kWindow % N == 0, "quick_reduce: a codec's kValues is 8, 16, 32 or 64");
  using Bits = std::conditional_t<kPerWord == 2, u16, u32>;

  static QR_HOST_DEVICE constexpr int offset(int i) {
    return Interleaved ? i / kPiece * kPiece * kLanes + i % kPiece : i;
  }

  static QR_DEVICE bool is_aligned(const T* address) {
    return !arch::kAlignmentMatters || reinterpret_cast<std::uintptr_t>(address) % sizeof(Vector) == 0;
  }

  template <bool Aligned>
  static QR_DEVICE Values load_pieces(const T* from) {
    Pieces pieces;
    QR_UNROLL
    for (int i = 0; i < kPieces / kTogether; ++i)
      pieces[i] = arch::load_tensor<Aligned, kTogether>(from + offset(i * kPiece));
    return detail::bit_cast<Values>(pieces);
  }

  template <bool Aligned>
  static QR_DEVICE void store_pieces(T* to, const Values& values) {
    const auto pieces = detail::bit_cast<Pieces>(values);
    QR_UNROLL
    for (int i = 0; i < kPieces / kTogether; ++i)
      arch::store_tensor<Aligned>(to + offset(i * kPiece), pieces[i]);
  }

  [[nodiscard]] QR_DEVICE int ragged_room() const { return static_cast<int>(detail::max<i64>(room_, 0)); }

  QR_DEVICE Values load_ragged(const T* from) const {
    const int room = ragged_room();
    Values values{};
    QR_UNROLL
    for (int i = 0; i < N; ++i) {
      if (offset(i) < room)
        values.words[i / kPerWord] |= u32{detail::bit_cast<Bits>(from[offset(i)])} << (i % kPerWord * 16);
    }
    return values;
  }

  QR_DEVICE void store_ragged(T* to, const Values& values) const {
    const int room = ragged_room();
    QR_UNROLL
    for (int i = 0; i < N; ++i) {
      if (offset(i) < room)
        to[offset(i)] =
            detail::bit_cast<T>(static_cast<Bits>(values.words[i / kPerWord] >> (i % kPerWord * 16)));
    }
  }

  i64 first_;
  i64 room_;  ///< Elements from first_ to the end of the run.
};

QR_END_NAMESPACE
