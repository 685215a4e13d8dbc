// The parts of two-shot that both protocols share. `Mail` is a WordMail or a PayloadMail.
#pragma once

#include <quick_reduce/block/partition.hpp>
#include <quick_reduce/codec/sum.hpp>
#include <quick_reduce/peer/channel.hpp>

QR_BEGIN_NAMESPACE
namespace detail {

template <class Codec>
using PacketOf = Packet<Codec::kBytes>;

/// What ranks must agree on, apart from the shape of the call.
template <class Codec, class T>
inline constexpr u64 kFormatId = hash(kCodecId<Codec>, kIsHalf<T>, kIsBfloat16<T>);

template <class Mail, class Packet>
QR_DEVICE void broadcast(const View& view, const Mail& mail, Phase phase, const Packet& packet) {
  QR_NO_UNROLL
  for (int distance = 1; distance < view.world(); ++distance) mail.send(phase, view.peer(distance), packet);
}

/// Sums the ranks' contributions in rank order, fetching `Batch` at a time. This rank's goes in unquantized,
/// unless `as_packet`: then `own_packet` takes its place, and the sum is the same whoever computes it.
template <class Codec, int Batch, class T, class Mail>
QR_DEVICE Values<float, Codec::kValues> reduce(const View& view, const Mail& mail,
                                               const Values<T, Codec::kValues>& own,
                                               const PacketOf<Codec>& own_packet, bool as_packet) {
  Sum<Codec, T> sum;
  if (!as_packet) sum.add(own);
  for (int first = 0; first < view.world(); first += Batch) {
    const auto packets = mail.template receive<Batch>(Phase::kScatter, first);
    QR_UNROLL
    for (int j = 0; j < Batch; ++j) {
      const bool is_own = first + j == view.rank;
      if (first + j >= view.world() || (is_own && !as_packet)) continue;
      PacketOf<Codec> packet = packets[j];
      if (is_own) packet = own_packet;
      sum.add(packet);
    }
  }
  return sum.total(view.world());
}

template <class Codec, class T>
QR_DEVICE Values<T, Codec::kValues> decode_to(const PacketOf<Codec>& packet) {
  return convert<T>(Codec::decode(packet, 1.0F));
}

}  // namespace detail
QR_END_NAMESPACE
