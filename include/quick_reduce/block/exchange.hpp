// The low-latency protocol's unit of work: a collective over one packet in each thread, with no fence.
//
// Each packet has an owner. The thread of the same index on the owner sums it, and the others wait for the answer.
// In one-shot every rank owns everything.
#pragma once

#include <quick_reduce/block/stages.hpp>
#include <quick_reduce/peer/word_mail.hpp>

QR_BEGIN_NAMESPACE
namespace detail {

/// A thread's part in an exchange. All of it but `owner` in one-shot is the same on every rank.
struct Role {
  Operation operation;
  bool one_shot;
  bool batch_invariant;
  int owner;
  int lane;   ///< Among the threads with this owner.
  int lanes;  ///< At most word_capacity().
  bool active;
};

template <class Codec>
QR_HOST_DEVICE constexpr int exchange_capacity(const Layout& layout, bool one_shot) {
  return word_capacity(layout, Codec::kBytes, one_shot ? 1 : 2);
}

/// Replaces an active thread's `values` with the result; in reduce-scatter, only on their owner.
/// After a failure they are NaN.
template <class Codec, class T>
QR_DEVICE void exchange(Channel& channel, u64 description, const Role& role, Values<T, Codec::kValues>& values) {
  // As many packets in flight as the registers allow.
  constexpr int kBatch = Codec::kBytes <= 16 ? kMaxRanks : (Codec::kBytes <= 34 ? 4 : 2);
  const View& view = channel.view();
  const bool reduces = role.operation != Operation::kAllGather;
  const bool gathers = role.operation != Operation::kReduceScatter && !role.one_shot;
  const bool owns = role.owner == view.rank;

  channel.begin(kFormatId<Codec, T> + hash(description + role.lanes));
  const WordMail<PacketOf<Codec>, Codec::kBytes> mail(channel, role.lane, role.lanes);
  const bool active = role.active && channel.ok();
  PacketOf<Codec> packet = Codec::encode(values);

  if (active && role.one_shot) broadcast(view, mail, Phase::kScatter, packet);
  if (active && reduces && !owns) mail.send(Phase::kScatter, role.owner, packet);
  arch::converge();

  if (active && reduces && owns) {
    const bool as_packet = kIsLossless<Codec> || role.one_shot || role.batch_invariant;
    const auto sum = reduce<Codec, kBatch>(view, mail, values, packet, as_packet);
    if (gathers) {
      packet = Codec::encode(sum);
    } else {
      values = convert<T>(sum);
    }
  }
  if (active && gathers && owns && channel.ok()) broadcast(view, mail, Phase::kGather, packet);
  arch::converge();

  if (active && gathers) {
    if (!owns) packet = mail.template receive<1>(Phase::kGather, role.owner)[0];
    values = decode_to<Codec, T>(packet);  // On the owner too, so that all ranks get the same bits.
  }
  if (!channel.agree()) values = Values<T, Codec::kValues>::nans();
}

}  // namespace detail
QR_END_NAMESPACE
