// A collective over a whole tensor by the low-latency protocol: for small and middle sizes.
#pragma once

#include <quick_reduce/block/exchange.hpp>

QR_BEGIN_NAMESPACE

/// Exact values go in single vectors, which spreads a small message over the most threads.
template <class Codec, class T, class Cast = NoCast>
using LowLatencyCodec = CodecFor<Codec, T, Cast, sizeof(Vector) / sizeof(T)>;

namespace block {

/// Takes the same arguments as block::pipelined, and one-shot partitions too. A block needs a thread for each shard.
template <class Codec, class T, class Cast = NoCast, class Load, class Store>
QR_DEVICE bool low_latency(Channel& channel, const Partition& partition, Load load, Store store) {
  using Wire = LowLatencyCodec<Codec, T, Cast>;
  using Span = Span<T, Wire::kValues>;
  const Operation operation = partition.operation();
  const bool one_shot = partition.shards() < channel.world();
  if (block_size() < partition.shards()) channel.fail(ErrorCode::kCapacity);

  // Runs of `lanes` threads take a shard each.
  const int lanes = detail::max(
      detail::min(block_size() / partition.shards(), detail::exchange_capacity<Wire>(channel.view().layout, one_shot)),
      1);
  const int shard = thread_index() / lanes;
  const int lane = thread_index() % lanes;
  const int owner = one_shot ? channel.rank() : shard;
  const bool loads = operation != Operation::kAllGather || owner == channel.rank();
  const bool stores = operation != Operation::kReduceScatter || owner == channel.rank();
  const i64 packets = partition.packets(Wire::kValues);
  const i64 stride = i64{lanes} * grid_size();

  const auto is_active = [&](i64 first) { return shard < partition.shards() && first + lane < packets; };
  const auto fetch = [&](i64 first) -> typename Span::Values {
    if (is_active(first) && loads) return load(partition.input<Span>(shard, first + lane));
    return {};
  };

  // Even a block without work makes one exchange, to hear from its peers.
  i64 first = i64{lanes} * block_index();
  auto next = fetch(first);
  do {
    auto values = next;
    next = fetch(first + stride);
    const detail::Role role{operation, one_shot, partition.is_batch_invariant(), owner, lane, lanes, is_active(first)};
    detail::exchange<Wire>(channel, partition.hash(), role, values);
    if (role.active && stores) store(partition.output<Span>(shard, first + lane), values);
    first += stride;
  } while (first < packets);
  return channel.ok();
}

}  // namespace block
QR_END_NAMESPACE
