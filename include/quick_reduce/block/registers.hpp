// Blocking collectives over values that a kernel holds in registers.
//
// Thread t of block b is combined with thread t of block b on the other ranks. Every thread of the block
// calls, with zeros if it has no data. The result replaces `values`; on failure that is NaN and the call
// returns false.
#pragma once

#include <quick_reduce/block/exchange.hpp>

QR_BEGIN_NAMESPACE
namespace block {

/// The rank that owns this thread's values in reduce_scatter and all_gather: the block's threads are cut into
/// one contiguous piece for each rank.
QR_DEVICE int owner(const Channel& channel) {
  return channel.place().thread / detail::ceil_div(channel.place().threads, channel.world());
}

}  // namespace block

namespace detail {

/// As many exchanges as it takes to move `N` values of every thread.
template <class Codec, class Cast, class T, int N>
QR_DEVICE bool exchange_all(Channel& channel, Operation operation, bool one_shot, Values<T, N>& values) {
  using Wire = CodecFor<Codec, T, Cast, N>;
  using Block = Values<T, Wire::kValues>;
  constexpr int kWords = Values<T, N>::kWords;
  const int threads = one_shot ? channel.place().threads : ceil_div(channel.place().threads, channel.world());
  const int lanes = min(threads, exchange_capacity<Wire>(channel.view().layout, one_shot));
  const int owner = one_shot ? channel.rank() : block::owner(channel);
  const int own_distance = owner - channel.rank() + (owner > channel.rank() ? 0 : channel.world());
  const u64 description =
      hash(kFormatId<Wire, T>, operation, one_shot, N, channel.place().threads, channel.place().blocks);

  QR_UNROLL
  for (int word = 0; word < kWords; word += Block::kWords) {
    Block part{};
    QR_UNROLL
    for (int i = 0; i < min(Block::kWords, kWords - word); ++i) part.words[i] = values.words[word + i];
    for (int first = 0; first < threads; first += lanes) {
      const int lane = channel.place().thread % threads - first;
      const int distance = lane >= 0 && lane < lanes ? own_distance : kMaxRanks + 1;
      exchange<Wire, T, Known<kMaxRanks, true>>(
          channel, description, {operation, one_shot, false, distance, kMaxRanks, lane},
          [&](int) { return part; }, [&](int, const Block& result) { part = result; });
    }
    QR_UNROLL
    for (int i = 0; i < min(Block::kWords, kWords - word); ++i) values.words[word + i] = part.words[i];
  }
  if (!channel.ok()) values = Values<T, N>::nans();
  return channel.ok();
}

}  // namespace detail

namespace block {

/// Two-shot, except between two ranks, where one-shot sends no more.
template <class Codec, class Cast = NoCast, class T, int N>
QR_DEVICE bool all_reduce(Channel& channel, Values<T, N>& values) {
  return detail::exchange_all<Codec, Cast>(channel, Operation::kAllReduce, channel.world() <= 2, values);
}

/// One trip instead of two, for world / 2 times the bytes.
template <class Codec, class Cast = NoCast, class T, int N>
QR_DEVICE bool all_reduce_one_shot(Channel& channel, Values<T, N>& values) {
  return detail::exchange_all<Codec, Cast>(channel, Operation::kAllReduce, true, values);
}

/// A thread gets the sum only on its owner(). Elsewhere its values stay as they were.
template <class Codec, class Cast = NoCast, class T, int N>
QR_DEVICE bool reduce_scatter(Channel& channel, Values<T, N>& values) {
  return detail::exchange_all<Codec, Cast>(channel, Operation::kReduceScatter, false, values);
}

/// Every thread gets the values that it has on its owner().
template <class Codec, class Cast = NoCast, class T, int N>
QR_DEVICE bool all_gather(Channel& channel, Values<T, N>& values) {
  return detail::exchange_all<Codec, Cast>(channel, Operation::kAllGather, false, values);
}

}  // namespace block
QR_END_NAMESPACE
