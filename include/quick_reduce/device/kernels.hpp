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
  Route route;
  const T* input;
  T* output;
  u32 ticket;
};

template <class T, class Run>
QR_DEVICE void run_job(const View& view, const Job<T>& job, Run run) {
  Channel channel(view, block_shared<ChannelStorage>());
  run(
      channel, [&](const auto& span) { return span.load(job.input); },
      [&](const auto& span, const auto& values) { span.store(job.output, values); });
  if (job.ticket != 0) channel.counters().ticket = job.ticket;
}

template <class Codec, class T>
QR_KERNEL void QR_LAUNCH_BOUNDS(Schedule::kMaxThreads, QR_X_RES)
    pipelined_kernel(QR_ARGUMENT View view, QR_ARGUMENT Job<T> job) {
  run_job(view, job, [&](Channel& channel, auto load, auto store) { run_pipelined<Codec, T>(channel, job.route, load, store); });
}

/// On a small message the time goes into one thread's instructions, so it pays to fix these at compile time.
template <class Codec, class T, int MaxWorld, bool OneShot>
QR_KERNEL void QR_LAUNCH_BOUNDS(Schedule::kMaxThreads, Schedule::kResidentBlocks)
    low_latency_kernel(QR_ARGUMENT View view, QR_ARGUMENT Job<T> job) {
  run_job(view, job, [&](Channel& channel, auto load, auto store) {
    run_low_latency<Codec, T, MaxWorld>(channel, job.route, OneShot, load, store);
  });
}

/// One thread that holds back its stream until the eager call with `ticket`, on another stream, has left all its
/// `blocks` channels. An event would have to be recorded after every call, as that stream may be gone by now.
template <class = void>
QR_KERNEL void await_turn_kernel(QR_ARGUMENT View view, u32 ticket, int blocks) {
  int channel = 0;
  const auto ready = [&] {
    for (; channel < blocks; ++channel) {
      const u64 counters = arch::load_relaxed(&view.own_at<Signals>(view.layout.signals(channel))->counters);
      if (counters == Counters::kTaken || Counters::unpack(counters).ticket != ticket) return false;
    }
    return true;
  };
  const auto inspect = [&] { return Fault(ErrorCode::kTimeout, view.rank, view.rank); };
  // Twice the timeout, so that the earlier call, which knows who is missing, gives up first.
  if (const Fault fault = wait_until(view, 2 * view.timeout_ticks, ready, inspect)) report(view, fault);
}

}  // namespace detail
QR_END_NAMESPACE
