// All-reduce, residual add and RMSNorm in one kernel, by either protocol. A block has whole rows, so the sums
// are normalized in registers and never go to memory.
#pragma once

#include <quick_reduce/block/pipelined.hpp>
#include <quick_reduce/block/registers.hpp>
#include <quick_reduce/block/rms_norm.hpp>

QR_BEGIN_NAMESPACE
namespace detail {

struct NormStorage {
  ChannelStorage channel;
  RowStorage rows;
};

/// One exchange for each part of each group, in which every rank owns some of the threads. It must have a
/// lane for them all.
template <class Codec, class T, int MaxWorld>
QR_KERNEL void QR_LAUNCH_BOUNDS(Rows::kMaxThreads, 1)
    low_latency_norm_kernel(QR_ARGUMENT View view, QR_ARGUMENT RmsNorm<T> norm, QR_ARGUMENT Rows rows,
                            QR_ARGUMENT Deal deal) {
  auto& storage = block_shared<NormStorage>();
  Channel channel(view, storage.channel, this_flat_place());
  RowTeam<T, Codec::kValues> team(rows, channel.place(), storage.rows);
  const NormEpilogue<T, Codec::kValues> epilogue(norm, rows, team);

  int group = 0;
  int part = 0;
  // Even a block without work makes one exchange, to hear from its peers.
  QR_NO_UNROLL
  do {
    const bool exists = team.has_packet(group, part);
    Values<T, Codec::kValues> residual{};
    Values<T, Codec::kValues> sums{};
    Role role = deal.role(channel, 0, exists);
    role.operation = Operation::kAllReduce;  // As it is, but now the compiler knows.
    const bool ok = exchange<Codec, T, Known<MaxWorld, true>>(
        channel, deal.description, role,
        [&](int) {
          const auto input = team.span(group, part).load(norm.input);
          residual = team.span(group, part).load(norm.residual);
          return input;
        },
        [&](int, const auto& values) { sums = values; });
    if (QR_RARELY(!ok)) return epilogue.poison();
    epilogue(group, part, sums, residual);
    part = part + 1 < rows.parts ? part + 1 : 0;
    group += part == 0 ? 1 : 0;
  } while (team.has_group(group));
}

/// The pipeline's view of a block's rows. It sees the block as a single lane, whose packets are the parts of
/// groups, and the ranks take turns in owning a group.
template <class T, int N>
struct NormAccess {
  using Fetched = Values<T, N>;

  const Channel& channel;
  const RmsNorm<T>& norm;
  const Rows& rows;
  RowTeam<T, N>& team;
  int rotation;  ///< Differs between blocks, so that a few groups do not all fall to the same rank.

  struct Item {
    int group;
    int part;
  };

  [[nodiscard]] QR_DEVICE Item item(int shard, i64 packet) const {
    const auto nth = static_cast<u32>(packet);
    const u32 round = QR_RARELY(rows.parts > 1) ? nth / rows.parts : nth;
    const int turn = shard + rotation - (shard + rotation >= channel.world() ? channel.world() : 0);
    return {static_cast<int>(round) * channel.world() + turn, static_cast<int>(nth - round * rows.parts)};
  }

  [[nodiscard]] QR_DEVICE int seat(int lane) const {
    return lane * channel.place().threads + channel.place().thread;
  }

  [[nodiscard]] QR_DEVICE bool exists(int shard, i64 packet) const {
    const Item at = item(shard, packet);
    return team.has_packet(at.group, at.part);
  }

  [[nodiscard]] QR_DEVICE Values<T, N> load(int shard, i64 packet) const {
    const Item at = item(shard, packet);
    return team.span(at.group, at.part).load(norm.input);
  }

  [[nodiscard]] QR_DEVICE Fetched fetch(int shard, i64 packet) const {
    const Item at = item(shard, packet);
    return team.span(at.group, at.part).load(norm.residual);
  }

  QR_DEVICE void store(int shard, i64 packet, const Values<T, N>& sums, const Fetched& residual) const {
    const Item at = item(shard, packet);
    if (team.has_group(at.group)) NormEpilogue<T, N>(norm, rows, team)(at.group, at.part, sums, residual);
  }
};

template <class Codec, class T>
QR_KERNEL void QR_LAUNCH_BOUNDS(Rows::kMaxThreads, 1)
    pipelined_norm_kernel(QR_ARGUMENT View view, QR_ARGUMENT RmsNorm<T> norm, QR_ARGUMENT Rows rows,
                          QR_ARGUMENT Route route) {
  auto& storage = block_shared<NormStorage>();
  Channel channel(view, storage.channel, this_flat_place());
  RowTeam<T, Codec::kValues> team(rows, channel.place(), storage.rows);
  NormAccess<T, Codec::kValues> access{channel, norm, rows, team, channel.place().block % view.world()};
  run_steps<Codec, T>(channel, route, access, [] { return Place{0, 1, 0, 1}; });
  if (QR_RARELY(!channel.ok())) NormEpilogue<T, Codec::kValues>(norm, rows, team).poison();
}

}  // namespace detail
QR_END_NAMESPACE
