// Pipelined two-shot: for large messages. A tile is a run of packets from every shard. In step i a block
//
//   scatters tile i:     sends each shard's packets to its owner,
//   reduces tile i - 1:  sums its own shard and sends the sum to everyone,
//   gathers tile i - 2:  decodes the other owners' sums,
//
// and then shakes hands once with its peers. Reduce-scatter leaves out the last stage and all-gather the first.
#pragma once

#include <quick_reduce/block/stages.hpp>
#include <quick_reduce/peer/payload_mail.hpp>

#ifndef QR_X_SB
#define QR_X_SB 2
#endif
#ifndef QR_X_RB
#define QR_X_RB 4
#endif
#ifndef QR_X_GB
#define QR_X_GB 2
#endif

QR_BEGIN_NAMESPACE
namespace detail {

/// The three stages, for one packet of each shard.
template <class Codec, class T, class Load, class Store>
struct Stages {
  using Span = quick_reduce::Span<T, Codec::kValues>;
  using Values = typename Span::Values;
  using Mail = PayloadMail<PacketOf<Codec>, Codec::kBytes>;

  // Loads issued before the first is used.
  static constexpr int kScatterBatch = sizeof(Values) <= 64 ? QR_X_SB : 1;
  static constexpr int kReduceBatch = QR_X_RB;
  static constexpr int kGatherBatch = QR_X_GB;

  const View& view;
  const Partition& partition;
  Load& load;
  Store& store;

  QR_DEVICE void scatter(const Mail& mail, i64 packet) const {
    for (int first = 1; first < view.world(); first += kScatterBatch) {
      Array<Values, kScatterBatch> values;
      QR_UNROLL
      for (int j = 0; j < kScatterBatch; ++j) {
        if (first + j < view.world()) values[j] = load(partition.input<Span>(view.peer(first + j), packet));
      }
      QR_UNROLL
      for (int j = 0; j < kScatterBatch; ++j) {
        if (first + j < view.world()) mail.send(Phase::kScatter, view.peer(first + j), Codec::encode(values[j]));
      }
    }
  }

  QR_DEVICE void reduce(const Mail& mail, i64 packet) const {
    Values values = load(partition.input<Span>(view.rank, packet));
    const bool as_packet = kIsLossless<Codec> || partition.is_batch_invariant();
    const Operation operation = partition.operation();
    PacketOf<Codec> encoded{};
    if (as_packet || operation == Operation::kAllGather) encoded = Codec::encode(values);
    if (operation != Operation::kAllGather) {
      const auto sum = detail::reduce<Codec, kReduceBatch>(view, mail, values, encoded, as_packet);
      if (operation == Operation::kAllReduce) {
        encoded = Codec::encode(sum);
      } else {
        values = convert<T>(sum);
      }
    }
    if (operation != Operation::kReduceScatter) {
      broadcast(view, mail, Phase::kGather, encoded);
      values = decode_to<Codec, T>(encoded);  // So that the owner gets the same bits as its peers.
    }
    store(partition.output<Span>(view.rank, packet), values);
  }

  QR_DEVICE void gather(const Mail& mail, i64 packet) const {
    for (int first = 0; first < view.world(); first += kGatherBatch) {
      const auto packets = mail.template receive<kGatherBatch>(Phase::kGather, first);
      QR_UNROLL
      for (int j = 0; j < kGatherBatch; ++j) {
        if (first + j == view.rank || first + j >= view.world()) continue;
        store(partition.output<Span>(first + j, packet), decode_to<Codec, T>(packets[j]));
      }
    }
  }

  /// Marks the output as not being a sum.
  QR_DEVICE void poison(i64 packet) const {
    const int shards = partition.operation() == Operation::kReduceScatter ? 1 : partition.shards();
    QR_NO_UNROLL
    for (int shard = 0; shard < shards; ++shard) store(partition.output<Span>(shard, packet), Values::nans());
  }
};

}  // namespace detail

namespace block {

/// Runs a collective over a whole tensor. Every thread of every block of the grid calls it, and the grid has the
/// same size on every rank.
///
/// `load(span)` returns the input's values at a Span, and `store(span, values)` takes the result for one. Each is
/// called once for an element, by one thread, and load comes first, so the output may be the input. After a failure
/// `store` is given NaN for all of the block's output, and the call returns false.
///
/// `tile` is the most packets of a shard between two handshakes. The default is one for each thread.
template <class Codec, class T, class Cast = NoCast, class Load, class Store>
QR_DEVICE bool pipelined(Channel& channel, const Partition& partition, Load load, Store store, int tile = 0) {
  using Wire = CodecFor<Codec, T, Cast>;
  using Stages = detail::Stages<Wire, T, Load, Store>;
  const Stages stages{channel.view(), partition, load, store};
  const int lanes =
      detail::min(tile > 0 ? tile : block_size(), detail::payload_capacity(channel.view().layout, Wire::kBytes));
  const i64 packets = partition.packets(Wire::kValues);
  const i64 start = i64{lanes} * block_index();
  const i64 stride = i64{lanes} * grid_size();

  // How far the later stages trail the first, in packets.
  const bool scatters = partition.operation() != Operation::kAllGather;
  const bool gathers = partition.operation() != Operation::kReduceScatter;
  const i64 reduce_lag = scatters ? stride : 0;
  const i64 gather_lag = reduce_lag + (gathers ? stride : 0);
  const auto exists = [&](i64 packet) { return static_cast<u64>(packet) < static_cast<u64>(packets); };

  if (partition.shards() != channel.world()) channel.fail(ErrorCode::kCapacity);
  channel.begin(detail::hash(detail::kFormatId<Wire, T>, partition.hash(), -lanes));
  for (i64 first = start; channel.ok(); first += stride) {
    for (int lane = thread_index(); lane < lanes; lane += block_size()) {
      const typename Stages::Mail mail(channel, lane, lanes);
      const i64 packet = first + lane;
      if (scatters && exists(packet)) stages.scatter(mail, packet);
      if (exists(packet - reduce_lag)) stages.reduce(mail, packet - reduce_lag);
      if (gathers && exists(packet - gather_lag)) stages.gather(mail, packet - gather_lag);
    }
    // Even a block without work shakes hands once, to hear from its peers.
    if (first > start && first + stride - gather_lag >= packets) break;
    channel.handshake();
  }
  sync_block();  // All reads of the workspace are done before the channel can pass to another kernel.

  for (i64 first = start; !channel.ok() && first < packets; first += stride) {
    for (int lane = thread_index(); lane < lanes && exists(first + lane); lane += block_size()) {
      stages.poison(first + lane);
    }
  }
  return channel.ok();
}

}  // namespace block
QR_END_NAMESPACE
