// Pipelined two-shot: for large messages. A tile is a run of packets from every shard, and a block goes through
//
//   scatter tile i       send each shard's packets to its owner    } together, so that loads, stores
//   gather tile i - 1    decode the other owners' sums             } and links are all busy
//   handshake
//   reduce tile i        sum the own shard, and send the sum to everyone
//   handshake
//
// Reduce-scatter has no gather and all-gather no scatter, so they need only one handshake a tile.
#pragma once

#include <quick_reduce/block/route.hpp>
#include <quick_reduce/codec/sum.hpp>
#include <quick_reduce/peer/payload_mail.hpp>

QR_BEGIN_NAMESPACE
namespace detail {

template <class Codec>
using PayloadMailOf = PayloadMail<PacketOf<Codec>, Codec::kBytes>;

/// A tile smaller than the block leaves whole waves over. They form teams that share out the peers.
template <class Codec, class T>
QR_HOST_DEVICE Route pipelined_route(const Layout& layout, const Partition& partition, int blocks, int threads,
                                     int tile) {
  const int lanes = min(tile > 0 ? tile : threads, PayloadMailOf<Codec>::capacity(layout));
  return make_route<Codec, T>(1, partition, blocks, lanes, lanes % arch::kWaveSize == 0 ? max(threads / lanes, 1) : 1);
}

/// The stages, for one packet of each shard.
template <class Codec, class T, class Load, class Store>
struct Stages {
  using Span = quick_reduce::Span<T, Codec::kValues>;
  using Values = typename Span::Values;
  using Mail = PayloadMailOf<Codec>;

  /// What a thread has fetched for one peer.
  struct Fetched {
    Values input;
    PacketOf<Codec> sum;
  };

  Channel& channel;
  const Route& route;
  Load& load;
  Store& store;

  /// In a batch-invariant sum the owner's contribution takes the same way as the others.
  [[nodiscard]] QR_DEVICE bool mails_itself() const {
    return !kIsLossless<Codec> && route.partition.is_batch_invariant();
  }

  /// Scatters the first `ahead` lanes of the tile that starts at packet `tile`, and gathers the first `behind` lanes of
  /// the one at `earlier`, for the team's peers. Each item is fetched while the one before it is worked on.
  QR_DEVICE void scatter_and_gather(int team, int first_lane, i64 tile, int ahead, i64 earlier, int behind) const {
    const int first_distance = team + (mails_itself() ? 0 : 1);
    if (first_distance >= channel.world()) return;
    const int lanes = max(ahead, behind);
    int next_lane = first_lane;
    int next_distance = first_distance;
    int lane = lanes;
    int peer = 0;
    Fetched next{};
    QR_NO_UNROLL
    for (;;) {
      const Fetched fetched = next;
      const int next_peer = channel.peer(next_distance);
      if (next_lane < ahead) next.input = load(route.partition.input<Span>(next_peer, tile + next_lane));
      if (next_lane < behind) next.sum = Mail(channel, next_lane).receive(next_peer);

      if (lane < ahead) Mail(channel, lane).send(peer, Codec::encode(fetched.input));
      if (lane < behind && peer != channel.rank()) {
        store(route.partition.output<Span>(peer, earlier + lane), decode_to<Codec, T>(fetched.sum));
      }
      if (next_lane >= lanes) return;

      lane = next_lane;
      peer = next_peer;
      next_distance += route.teams;
      if (next_distance >= channel.world()) {
        next_distance = first_distance;
        next_lane += channel.place().threads;
      }
    }
  }

  /// Reduces the first `lanes` lanes of the tile that starts at packet `tile`.
  QR_DEVICE void reduce_tile(i64 tile, int lanes) const {
    const bool loads = !mails_itself() || route.partition.operation() == Operation::kAllGather;
    QR_NO_UNROLL
    for (int lane = channel.place().thread; lane < lanes; lane += channel.place().threads) {
      Values own{};
      if (loads) own = load(route.partition.input<Span>(channel.rank(), tile + lane));
      reduce(Mail(channel, lane), tile + lane, own);
    }
  }

  QR_DEVICE void reduce(const Mail& mail, i64 packet, Values values) const {
    const Operation operation = route.partition.operation();
    const auto total = operation == Operation::kAllGather ? convert<float>(values) : sum(mail, values);
    if (operation == Operation::kReduceScatter) {
      values = convert<T>(total);
    } else {
      auto encoded = Codec::encode(total);
      if constexpr (kIsLossless<Codec>) {
        if (operation == Operation::kAllGather) encoded = Codec::encode(values);  // Keeps even a NaN's bits.
      }
      QR_NO_UNROLL
      for (int distance = 1; distance < channel.world(); ++distance) mail.send(channel.peer(distance), encoded);
      values = decode_to<Codec, T>(encoded);  // So that the owner gets the same bits as its peers.
    }
    store(route.partition.output<Span>(channel.rank(), packet), values);
  }

  /// In rank order, except that a lossy codec adds the owner's values last, unquantized.
  [[nodiscard]] QR_DEVICE auto sum(const Mail& mail, const Values& own) const {
    constexpr int kBatch = Codec::kBytes <= 32 ? 4 : 2;
    const auto is_mailed = [&](int rank) { return rank < channel.world() && (rank != channel.rank() || mails_itself()); };
    Sum<Codec, T> sum;
    QR_NO_UNROLL
    for (int first = 0; first < channel.world(); first += kBatch) {
      Array<PacketOf<Codec>, kBatch> packets;
      QR_UNROLL
      for (int j = 0; j < kBatch; ++j) {
        if (is_mailed(first + j)) packets[j] = mail.receive(first + j);
      }
      QR_UNROLL
      for (int j = 0; j < kBatch; ++j) {
        if (is_mailed(first + j)) sum.add(packets[j]);
        if (kIsLossless<Codec> && first + j == channel.rank()) sum.add(Codec::encode(own));
      }
    }
    if (!kIsLossless<Codec>) sum.add(own);
    return sum.total();
  }
};

template <class Codec, class T, class Load, class Store>
QR_DEVICE void run_pipelined(Channel& channel, const Route& route, Load load, Store store) {
  const Stages<Codec, T, Load, Store> stages{channel, route, load, store};
  const bool scatters = route.partition.operation() != Operation::kAllGather;
  const bool gathers = route.partition.operation() != Operation::kReduceScatter;
  const int team = route.teams > 1 ? arch::uniform(route.team_of(channel.place().thread)) : 0;
  const int first_lane = team < route.teams ? channel.place().thread - team * route.lanes : route.lanes;
  const i64 start = i64{route.lanes} * channel.place().block;
  const i64 stride = i64{route.lanes} * channel.place().blocks;

  channel.prepare();
  channel.begin(route.description);
  int behind = 0;  // The lanes of the tile before.
  for (i64 tile = start; channel.ok(); tile += stride) {
    const int ahead = static_cast<int>(max<i64>(min<i64>(route.packets - tile, route.lanes), 0));
    const bool last = ahead == 0 && tile > start;  // Even a block without work shakes hands, to hear from its peers.
    if (last) arch::admit_next_kernel();

    stages.scatter_and_gather(team, first_lane, tile, scatters ? ahead : 0, tile - stride, gathers ? behind : 0);
    if (scatters && gathers && (last || !channel.handshake())) break;
    stages.reduce_tile(gathers ? tile : tile - stride, gathers ? ahead : behind);
    if (last || !channel.handshake()) break;
    behind = ahead;
  }
  sync_block();  // All reads of the workspace are done before the channel can pass to another kernel.
  if (QR_RARELY(!channel.ok())) poison<Span<T, Codec::kValues>>(channel.place(), route, store);
}

}  // namespace detail

namespace block {

/// Runs a collective over a whole tensor. Every thread of every block of the grid calls it, and the grid has the
/// same size on every rank.
///
/// `load(span)` returns the input's values at a Span, and `store(span, values)` takes the result for one. Each is
/// called once for an element, and load comes first, so the output may be the input. After a failure `store` is given
/// NaN for all of the block's output, and the call returns false.
///
/// `tile` is the most packets of a shard between two handshakes. The default is one for each thread.
template <class Codec, class T, class Cast = NoCast, class Load, class Store>
QR_DEVICE bool pipelined(Channel& channel, const Partition& partition, Load load, Store store, int tile = 0) {
  using Wire = CodecFor<Codec, T, Cast>;
  if (partition.shards() != channel.world()) channel.fail(ErrorCode::kCapacity);
  const auto route = detail::pipelined_route<Wire, T>(channel.view().layout, partition, channel.place().blocks, channel.place().threads, tile);
  detail::run_pipelined<Wire, T>(channel, route, load, store);
  return channel.ok();
}

}  // namespace block
QR_END_NAMESPACE
