// Picks the algorithm, codec and launch shape of a call from what is the same on every rank.
#pragma once

#include <quick_reduce/arch/tuning.hpp>
#include <quick_reduce/block/low_latency.hpp>
#include <quick_reduce/block/pipelined.hpp>
#include <quick_reduce/host/call.hpp>

QR_BEGIN_NAMESPACE
namespace detail {

/// What the planner needs to know of a codec.
struct Format {
  struct Packet {
    int values;
    int bytes;
  };

  Packet low_latency;
  Packet pipelined;

  template <class Codec, class T>
  static constexpr Format of() {
    using Small = LowLatencyCodec<Codec, T>;
    using Large = CodecFor<Codec, T>;
    return {{Small::kValues, Small::kBytes}, {Large::kValues, Large::kBytes}};
  }
};

/// The largest grid that stays within this rank's share of the device, at `resident` blocks a compute unit.
inline int safe_blocks(const View& view, int resident) {
  return std::clamp(view.compute_units * resident / view.device_shares, 1, view.layout.channels);
}

inline int most_blocks(const View& view, int threads) {
  const int waves = ceil_div(max(threads, 1), arch::kTuning.wave_size);
  return safe_blocks(view, max(arch::kTuning.resident_threads / (waves * arch::kTuning.wave_size), 1));
}

inline Schedule shape(const View& view, const Call& call, const Format& format, Algorithm algorithm) {
  const Partition partition = call.partition(view.world(), algorithm);
  const int threads = arch::kTuning.max_threads;
  int budget = most_blocks(view, threads);
  if (call.options.max_blocks > 0) budget = min(budget, call.options.max_blocks);
  if (algorithm == Algorithm::kPipelined) {
    const i64 packets = max<i64>(partition.packets(format.pipelined.values), 1);
    const int capacity = view.layout.slot_bytes / format.pipelined.bytes / 64 * 64;
    const i64 steps = ceil_div<i64>(packets, i64{budget} * (threads > 1 ? min(capacity, threads) : capacity));
    const int tile = min(static_cast<int>(round_up<i64>(ceil_div(packets, steps * budget), 32)), capacity);
    return {algorithm, static_cast<int>(min<i64>(budget, ceil_div<i64>(packets, tile))), threads, tile};
  }
  const i64 packets = max<i64>(partition.packets(format.low_latency.values), 1);
  return {algorithm, static_cast<int>(min<i64>(budget, ceil_div<i64>(packets, threads / partition.shards()))), threads, 0};
}

inline Schedule plan_schedule(const View& view, const Call& call, const Format& format) {
  check_call(call);
  if (const auto& pinned = call.options.schedule) {
    check_schedule(*pinned, call, view.world(), view.layout.channels);
    return *pinned;
  }
  const i64 bytes = static_cast<i64>(call.count) * format.pipelined.bytes / format.pipelined.values;
  const bool one = call.operation == Operation::kAllReduce && call.options.row_length == 0 &&
                   bytes * (view.world() - 1) < arch::kTuning.one_shot_bytes;
  return shape(view, call, format,
               one ? Algorithm::kOneShot
                   : (bytes < arch::kTuning.low_latency_bytes ? Algorithm::kTwoShot : Algorithm::kPipelined));
}

inline bool exact_is_as_fast(const View&, const Call& call, const Format& exact, const Format&) {
  return static_cast<i64>(call.count) * exact.pipelined.bytes / exact.pipelined.values < arch::kTuning.exact_bytes;
}

}  // namespace detail
QR_END_NAMESPACE
