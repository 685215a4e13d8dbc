// The host's record of a rank's calls: it numbers them, and keeps eager ones in order across streams.
#pragma once

#include <quick_reduce/device/kernels.hpp>
#include <quick_reduce/host/kernel_registry.hpp>
#include <quick_reduce/host/local_group.hpp>

#include <map>

QR_BEGIN_NAMESPACE
namespace detail {

/// void, but only once a template is instantiated: g++ 12 would otherwise forget to emit the kernel.
template <class T>
using Dependent = std::enable_if_t<sizeof(T) != 0>;

/// What the runtime said about a kernel of the user's.
struct KernelFit {
  int blocks = 0;  ///< 0 until it has been asked.
  bool can_start_early = false;
};

class CallLog {
 public:
  explicit CallLog(std::shared_ptr<LocalGroup> group) : group_(std::move(group)) {}

  /// Every call takes a turn before its arguments are checked. If only one rank refuses a call, its next one
  /// then cannot be summed with the call that the others are still in.
  ///
  /// Captured calls count from the last eager one, so that a capture abandoned on one rank is soon forgotten.
  Turn take_turn(Stream stream) {
    const u64 captured_before = std::exchange(captured_, 0);
    ++eager_;  // First, in case the stream is bad.
    const bool captured = arch::is_capturing(stream);
    if (captured) {
      --eager_;
      captured_ = captured_before + 1;
    }
    return {hash(group_->id(), eager_, captured_), captured ? 0 : static_cast<u32>(eager_ % 0xffffffffU) + 1};
  }

  /// Calls `launch(view)` with the turn filled in. It must start `blocks` blocks on `stream`, which will run
  /// after the last eager call.
  template <class Launch>
  void enqueue(View view, const Turn& turn, int blocks, Stream stream, Launch launch) {
    view.turn = turn;
    if (turn.ticket == 0) return launch(view);
    const u64 queue = arch::queue_of(stream);
    group_->claim_stream(view.rank, queue, eager_);
    if (last_.ticket != 0 && last_.queue != queue) {
      Kernel<await_turn_kernel<Dependent<Launch>>>::launch(1, kHelperThreads, stream, view, last_.ticket,
                                                           last_.blocks);
    }
    launch(view);
    last_ = {queue, turn.ticket, blocks};
  }

  KernelFit& fit(const void* kernel, int threads, std::size_t shared_bytes) {
    return fits_[{kernel, threads, shared_bytes}];
  }

 private:
  struct Launched {
    u64 queue;
    u32 ticket;
    int blocks;
  };

  std::shared_ptr<LocalGroup> group_;
  u64 eager_ = 0;
  u64 captured_ = 0;
  Launched last_{};
  std::map<std::tuple<const void*, int, std::size_t>, KernelFit> fits_;
};

}  // namespace detail
QR_END_NAMESPACE
