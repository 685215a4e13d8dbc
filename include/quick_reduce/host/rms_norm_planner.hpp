// Picks the protocol and launch shape of a fused norm, whose blocks take whole rows.
#pragma once

#include <quick_reduce/block/rows.hpp>
#include <quick_reduce/host/planner.hpp>

QR_BEGIN_NAMESPACE
namespace detail {

struct NormPlan {
  Algorithm algorithm;
  int blocks;
  Rows rows;
  int depth;  ///< Pipelined: a rank's parts of groups between two handshakes.
};

/// `Codec` is as the user names it.
template <class Codec, class T>
class NormPlanner {
 public:
  NormPlanner(const View& view, const Call& call, int tokens, int hidden)
      : view_(view), call_(call), tokens_(tokens), hidden_(hidden) {}

  [[nodiscard]] NormPlan plan() const {
    if (const auto& pinned = call_.options.schedule) {
      check_schedule(*pinned, call_, view_.world(), view_.layout.channels, Rows::kMaxThreads);
      const NormPlan plan = shape(pinned->algorithm, pinned->blocks, pinned->threads, pinned->tile);
      check_schedule(*pinned, call_, view_.world(), budget(plan.rows.threads()), Rows::kMaxThreads);
      return plan;
    }
    const Planner<Codec, T> plain(view_, call_);
    const NormPlan small = spread(prefers_one_shot(plain) ? Algorithm::kOneShot : Algorithm::kTwoShot);
    const bool is_small = plain.load() < arch::kTuning.flags_bytes && small.rows.groups() <= 2;
    return is_small ? small : spread(Algorithm::kPipelined);
  }

 private:
  using Wire = CodecFor<Codec, T>;

  [[nodiscard]] int budget(int threads) const { return block_budget(view_, call_.options, threads); }

  /// A row goes to every peer from a single compute unit, which limits one-shot to short ones.
  [[nodiscard]] bool prefers_one_shot(const Planner<Codec, T>& plain) const {
    constexpr int kBytesInATrip = 24 << 10;
    return plain.prefers_one_shot() &&
           hidden_ / Wire::kValues * Wire::kBytes * (view_.world() - 2) <= kBytesInATrip;
  }

  [[nodiscard]] NormPlan shape(Algorithm algorithm, int blocks, int threads, int depth) const {
    const int capacity = min(min(PayloadMailOf<Wire>::capacity(view_.layout), Rows::kMaxThreads),
                             exchange_capacity<Wire>(view_.layout, false) * view_.world()) /
                         arch::kShuffleLanes * arch::kShuffleLanes;
    // On the CPU, a row has one thread unless the caller asks for more.
    const int largest_team = arch::kWaveSize == 1 ? min(threads, capacity) : capacity;
    const Rows rows = Rows::of(tokens_, hidden_, Wire::kValues, largest_team, blocks, min(threads, capacity));
    if (algorithm == Algorithm::kOneShot && rows.threads() > exchange_capacity<Wire>(view_.layout, true))
      algorithm = Algorithm::kTwoShot;
    if (depth == 0) {
      const i64 wanted =
          max<i64>(arch::kTuning.step_bytes / (view_.world() * Wire::kBytes * rows.threads()), 1);
      const int items = max(ceil_div(rows.groups(), view_.world()) * rows.parts, 1);
      depth = ceil_div(items, static_cast<int>(ceil_div<i64>(items, wanted)));
    }
    return {algorithm, blocks, rows,
            min(depth, PayloadMailOf<Wire>::capacity(view_.layout) / rows.threads())};
  }

  /// The smallest block with which all rows are under way at once, or else the one that takes the fewest
  /// turns.
  [[nodiscard]] NormPlan spread(Algorithm algorithm) const {
    std::optional<NormPlan> best;
    const int most_threads = arch::kWaveSize == 1 ? 1 : Rows::kMaxThreads;
    for (int threads = min(2 * arch::kWaveSize, most_threads); threads <= most_threads; threads *= 2) {
      const Rows rows = shape(algorithm, 1, threads, 1).rows;
      const int blocks = std::clamp(rows.groups(), 1, budget(rows.threads()));
      const NormPlan plan = shape(algorithm, blocks, threads, 0);
      if (!best || 9 * plan.rows.groups() < 8 * best->rows.groups()) best = plan;
    }
    return *best;  // NOLINT(bugprone-unchecked-optional-access): the loop runs at least once.
  }

  const View& view_;
  const Call& call_;
  int tokens_;
  int hidden_;
};

}  // namespace detail
QR_END_NAMESPACE
