// How a collective's tensor is divided among the ranks.
#pragma once

#include <quick_reduce/block/span.hpp>
#include <quick_reduce/core/hash.hpp>

QR_BEGIN_NAMESPACE

enum class Operation : u8 { kAllReduce, kReduceScatter, kAllGather };

/// Cuts the whole tensor into contiguous shards of windows, one for each rank to own. It depends on neither codec
/// nor launch shape, and can be made on the host or in a kernel.
class Partition {
 public:
  /// `count` is the length of the tensor for all-reduce, and of one rank's piece for the other two.
  ///
  /// A `row_length`, which must divide `count`, makes the result batch-invariant: windows start afresh in every
  /// row, and an owner quantizes its own contribution like the others. There can be 2^32 - 1 such windows.
  QR_HOST_DEVICE Partition(Operation operation, i64 count, int world, i64 row_length = 0)
      : operation_(operation),
        shards_(world),
        total_(operation == Operation::kAllReduce ? count : count * world),
        row_length_(row_length),
        hash_(detail::hash(operation, world, count, row_length)),
        row_windows_(static_cast<u32>(detail::ceil_div<i64>(row_length, kWindow))) {
    const i64 windows = row_length > 0 ? count / row_length * row_windows_ : detail::ceil_div<i64>(count, kWindow);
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
    const auto window = static_cast<i64>(packet / Span::kLanes);
    i64 first = shard * shard_length_ + window * kWindow;
    i64 end = (shard + 1) * shard_length_;
    if (is_batch_invariant()) {
      const auto nth = static_cast<u32>(shard * shard_windows_ + window);
      first = nth / row_windows_ * row_length_ + i64{nth % row_windows_} * kWindow;
      end = (nth / row_windows_ + 1) * row_length_;
    }
    const i64 size = detail::max<i64>(detail::min<i64>(detail::min(end, total_) - first, kWindow), 0);
    return Span(first, static_cast<int>(size), static_cast<int>(packet % Span::kLanes));
  }

  Operation operation_;
  int shards_;
  i64 total_;
  i64 row_length_;
  u64 hash_;
  u32 row_windows_;
  i64 shard_windows_ = 0;
  i64 shard_length_ = 0;
};

QR_END_NAMESPACE
