// Whole rows of a tensor in one block, for kernels that need a row's statistics.
//
// Each block has a run of rows, and takes them a group at a time, with a team of threads for each row. A
// thread holds one packet, so a row that is longer than its team's packets takes several parts.
//
//   group   | team: row r | team: row r + 1 | ...
//   part 0  | 0 1 2 3     | 0 1 2 3         |       packets of the row, by thread
//   part 1  | 4 5 6 -     | 4 5 6 -         |
#pragma once

#include <quick_reduce/block/span.hpp>

QR_BEGIN_NAMESPACE
namespace detail {

struct Rows {
  static constexpr int kMaxThreads = 512;

  int length;
  float inverse_length;
  int team;  ///< A power of two, or a multiple of arch::kShuffleLanes.
  int parts;
  int group;  ///< Its rows.
  int share;  ///< Every block's rows.
  int extra;  ///< This many blocks have one more.
  Divisor team_of;

  /// The team depends on nothing but the length, the packet and its limit, and with it the order of a row's
  /// sums. A group is as many rows as `threads` have teams for, but at least one, and whole shuffles.
  static Rows of(int count, int length, int packet_values, int largest_team, int blocks, int threads) {
    const int packets = ceil_div(length, packet_values);
    const int parts = ceil_div(packets, largest_team);
    const int needed = ceil_div(packets, parts);
    int lanes = 1;
    while (lanes < min(needed, arch::kShuffleLanes)) lanes *= 2;
    const int team = round_up(needed, lanes);
    const int group = round_up(max(threads / team, 1), arch::kShuffleLanes / lanes);
    return {
        length,       1.0F / static_cast<float>(length), team, parts, group, count / blocks, count % blocks,
        Divisor(team)};
  }

  [[nodiscard]] int threads() const { return team * group; }
  /// Of the block that has the most.
  [[nodiscard]] int groups() const { return ceil_div(share + (extra > 0 ? 1 : 0), group); }
};

/// Shared memory for RowTeam. It needs no initializing.
struct RowStorage {
  Array<Array<Float2, Rows::kMaxThreads / arch::kShuffleLanes>, 2> partials;
};

/// A thread's place among its block's rows.
template <class T, int N>
class RowTeam {
 public:
  QR_DEVICE RowTeam(const Rows& rows, const Place& place, RowStorage& storage)
      : rows_(rows),
        storage_(storage),
        first_(place.block * rows.share + min(place.block, rows.extra)),
        count_(rows.share + (place.block < rows.extra ? 1 : 0)),
        nth_(rows.team_of.quotient(place.thread)),
        member_(place.thread - nth_ * rows.team) {}

  /// The same throughout the block.
  [[nodiscard]] QR_DEVICE bool has_group(int group) const { return group * rows_.group < count_; }
  [[nodiscard]] QR_DEVICE int row(int group) const { return first_ + group * rows_.group + nth_; }
  [[nodiscard]] QR_DEVICE int column(int part) const { return (part * rows_.team + member_) * N; }

  [[nodiscard]] QR_DEVICE bool has_packet(int group, int part) const {
    return row(group) < first_ + count_ && column(part) < rows_.length;
  }

  /// For a packet that exists.
  [[nodiscard]] QR_DEVICE Span<T, N> span(int group, int part) const {
    const i64 start = i64{row(group)} * rows_.length;
    return {start + column(part), start + rows_.length};
  }

  /// The team's sum of x and largest y, neither negative. All threads of the block call it together.
  QR_DEVICE Float2 combine(Float2 own) {
    constexpr u32 kLanes = arch::kShuffleLanes;
    own = shuffle(own);
    if (rows_.team <= static_cast<int>(kLanes)) return own;

    // Alternating keeps a fast thread's next partial from reaching a slow thread's reading of this one.
    turn_ ^= 1U;
    const u32 runs = static_cast<u32>(rows_.team) / kLanes;
    Float2* partials = &storage_.partials[static_cast<int>(turn_)][nth_ * runs];
    if (member_ % kLanes == 0) partials[member_ / kLanes] = own;
    sync_block();
    Float2 total{0, 0};
    QR_NO_UNROLL
    for (u32 run = member_ % kLanes; run < runs; run += kLanes) total = merge(total, partials[run]);
    return shuffle(total);
  }

 private:
  static QR_DEVICE Float2 merge(Float2 a, Float2 b) { return {a.x + b.x, fmaxf(a.y, b.y)}; }

  [[nodiscard]] QR_DEVICE Float2 shuffle(Float2 own) const {
    QR_UNROLL
    for (int distance = 1; distance < arch::kShuffleLanes; distance *= 2) {
      const Float2 other{arch::shuffle_xor(own.x, distance), arch::shuffle_xor(own.y, distance)};
      if (distance < rows_.team) own = merge(own, other);
    }
    return own;
  }

  const Rows& rows_;
  RowStorage& storage_;
  int first_;
  int count_;
  int nth_;  ///< Which team of the block.
  int member_;
  u32 turn_ = 0;
};

}  // namespace detail
QR_END_NAMESPACE
