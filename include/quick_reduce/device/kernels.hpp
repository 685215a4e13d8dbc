// The ready kernels: the block-level collectives, loading from one tensor and storing to another.
#pragma once

#include <quick_reduce/block/low_latency.hpp>
#include <quick_reduce/block/pipelined.hpp>
#include <quick_reduce/device/schedule.hpp>

QR_BEGIN_NAMESPACE
namespace detail {

/// A call's place in its rank's sequence of calls.
struct Turn {
  u64 tag;     ///< Equal on all ranks for the same call.
  u32 ticket;  ///< What await_turn_kernel looks for; 0 in a graph.
};

template <class T>
struct Job {
  Partition partition;
  const T* input;
  T* output;
  Turn turn;
  int tile;
};

template <class Codec, class T, class Cast, bool Pipelined>
QR_KERNEL void QR_LAUNCH_BOUNDS(Schedule::kMaxThreads, Schedule::kResidentBlocks)
    collective_kernel(QR_ARGUMENT View view, QR_ARGUMENT Job<T> job) {
#ifdef QR_X_EARLY
  if (job.tile == -1) arch::admit_next_kernel();
#endif
  arch::await_earlier_kernel();
#ifdef QR_X_EARLY
  if (job.tile == -2) arch::admit_next_kernel();
#endif
  Channel channel(view, block_shared<ChannelStorage>(), job.turn.tag);
  const auto load = [&](const auto& span) { return span.load(job.input); };
  const auto store = [&](const auto& span, const auto& values) { span.store(job.output, values); };
  if constexpr (Pipelined) {
    block::pipelined<Codec, T, Cast>(channel, job.partition, load, store, job.tile);
  } else {
    block::low_latency<Codec, T, Cast>(channel, job.partition, load, store);
  }
  if (job.turn.ticket != 0) channel.counters().ticket = job.turn.ticket;
}

/// One thread that holds back its stream until the eager call with `ticket`, on another stream, has left all its
/// `blocks` channels. An event would have to be recorded after every call, as that stream may be gone by now.
template <class = void>
QR_KERNEL void await_turn_kernel(QR_ARGUMENT View view, u32 ticket, int blocks) {
  int channel = 0;
  const auto missing = [&] {
    for (; channel < blocks; ++channel) {
      const u64 counters = arch::load_relaxed(&view.at<Signals>(view.rank, view.layout.signals(channel))->counters);
      if (counters == Counters::kTaken || bit_cast<Counters>(counters).ticket != ticket) return view.rank;
    }
    return kNobody;
  };
  // This wait starts later than the earlier call's own, which names the right rank if it times out.
  View patient = view;
  patient.timeout_ticks *= 2;
  if (const Fault fault = wait_until(patient, missing, [](int&) { return Fault(); })) report(view, fault);
}

}  // namespace detail
QR_END_NAMESPACE
