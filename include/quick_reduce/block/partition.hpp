// How a collective's tensor is divided among the ranks.
#pragma once

#include <quick_reduce/block/span.hpp>
#include <quick_reduce/core/hash.hpp>

QR_BEGIN_NAMESPACE

enum class Operation : u8 { kAllReduce, kReduceScatter, kAllGather };

/// Cuts the whole tensor into contiguous shards of windows, one for each rank to own. It depends on neither
/// codec nor launch shape, and can be made on the host or in a kernel.
class Partition {
 public:
  /// `count` is the length of the tensor for all-reduce, and of one rank's piece for the other two.
  ///
  /// A `row_length`, which must divide `count`, makes the result batch-invariant: windows start afresh in
  /// every row, and an owner quantizes its own contribution like the others. There can be 2^32 - 1 such
  /// windows.
  QR_HOST_DEVICE Partition(Operation operation, i64 count, int world, i64 row_length = 0)
      : operation_(operation),
        shards_(world),
        count_(count),
        piece_length_(operation == Operation::kAllReduce ? 0 : count),
        row_length_(row_length),
        hash_(detail::hash(operation, world, count, row_length)),
        row_windows_(static_cast<u32>(detail::ceil_div<i64>(row_length, kWindow))) {
    const i64 windows =
        row_length > 0 ? count / row_length * row_windows_ : detail::ceil_div<i64>(count, kWindow);
    shard_windows_ = operation == Operation::kAllReduce ? detail::ceil_div<i64>(windows, world) : windows;
    shard_length_ = operation == Operation::kAllReduce ? shard_windows_ * kWindow : count;
  }

  /// An all-reduce in which every rank sums everything: one trip instead of two, and quantized only once, but
  /// world / 2 times the bytes. Only block::low_latency takes it.
  static QR_HOST_DEVICE Partition one_shot(i64 count) { return {Operation::kAllReduce, count, 1}; }

  [[nodiscard]] QR_HOST_DEVICE Operation operation() const { return operation_; }
  [[nodiscard]] QR_HOST_DEVICE int shards() const { return shards_; }
  [[nodiscard]] QR_HOST_DEVICE bool is_batch_invariant() const { return row_length_ > 0; }
  [[nodiscard]] QR_HOST_DEVICE u64 hash() const { return hash_; }

  /// Whether it was made for a group of this size, with rows that divide the count.
  [[nodiscard]] QR_HOST_DEVICE bool fits(int world, bool or_one_shot) const {
    if (is_batch_invariant()) return shards_ == world && count_ % row_length_ == 0;
    return shards_ == world || (or_one_shot && shards_ == 1 && operation_ == Operation::kAllReduce);
  }

  /// For a partition that has none: lets the compiler see that.
  [[nodiscard]] QR_HOST_DEVICE Partition without_rows() const {
    Partition copy = *this;
    copy.row_length_ = 0;
    return copy;
  }

  /// The packets in each shard, at `values` a packet.
  [[nodiscard]] QR_HOST_DEVICE i64 packets(int values) const { return shard_windows_ * (kWindow / values); }

  /// A packet's place in the input. All-gather's input is one piece.
  template <class Span>
  [[nodiscard]] QR_HOST_DEVICE Span input(int shard, i64 packet) const {
    return span<Span>(operation_ == Operation::kAllGather ? 0 : shard, packet);
  }

  /// A packet's place in the output. Reduce-scatter's output is one piece.
  template <class Span>
  [[nodiscard]] QR_HOST_DEVICE Span output(int shard, i64 packet) const {
    return span<Span>(operation_ == Operation::kReduceScatter ? 0 : shard, packet);
  }

 private:
  template <class Span>
  [[nodiscard]] QR_HOST_DEVICE Span span(int shard, u64 packet) const {
    const u64 offset = packet * Span::kSize;
    const i64 end = count_ + shard * piece_length_;
    if (QR_RARELY(is_batch_invariant())) {
      const auto window = static_cast<u32>(shard * shard_windows_ + offset / kWindow);
      const i64 row = window / row_windows_ * row_length_;
      return Span(row + i64{window % row_windows_} * kWindow + offset % kWindow,
                  detail::min(row + row_length_, end));
    }
    return Span(shard * shard_length_ + offset, end);
  }

  Operation operation_;
  int shards_;
  i64 count_;
  i64 piece_length_;  ///< 0 in all-reduce, whose shards form one run.
  i64 row_length_;
  u64 hash_;
  u32 row_windows_;
  i64 shard_windows_ = 0;
  i64 shard_length_ = 0;
};

QR_END_NAMESPACE
