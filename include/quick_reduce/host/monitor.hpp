// The host's end of a view: it learns of failures without synchronizing, and can end waits.
#pragma once

#include <quick_reduce/host/call_log.hpp>
#include <quick_reduce/host/device_scope.hpp>

#include <optional>

QR_BEGIN_NAMESPACE

/// Throws the error of the first collective that failed, if one has. It does not wait for the device:
/// synchronize the stream first to cover calls still in flight. Any thread may call it.
inline void check(const View& view) {
  detail::require(view.control != nullptr, "view is empty: get one from Communicator::view() or make_view()");
  if (const Fault fault{__atomic_load_n(&view.control->fault, __ATOMIC_RELAXED)}) throw fault.to_error();
  if (__atomic_load_n(&view.control->request, __ATOMIC_RELAXED) == detail::Control::kAbort) {
    throw Fault(ErrorCode::kAborted, view.rank, view.rank).to_error();
  }
}

/// How many of this rank's calls the device has completed: eager ones, those in each replay of a graph, and
/// kernels of one's own that ran a collective. It waits for `stream`, and then throws if a call has failed.
inline u64 completed_calls(const View& view, Stream stream) {
  check(view);
  const DeviceScope scope(view.device);
  detail::require(!arch::is_capturing(stream), "stream is being captured, so it cannot be waited for");
  arch::synchronize(stream);  // A copy to the host could otherwise hold up other streams while it waits.
  u64 calls = 0;
  arch::copy(&calls, &view.own_at<detail::Header>(0)->completed, sizeof(calls), stream);
  arch::synchronize(stream);
  check(view);
  return calls;
}

/// Owns the host memory behind one View. Keep it until that view's kernels have finished.
class Monitor {
 public:
  /// Allocates, which can wait for running kernels. Make it before any rank of this process starts one.
  Monitor() : memory_(arch::allocate(sizeof(detail::Control), Memory::kPinnedHost)) { *control() = {}; }

  /// Ends this rank's waits within milliseconds, and through them its peers'. The group cannot be used again.
  /// Any thread may call it.
  void abort() const noexcept {
    __atomic_store_n(&control()->request, detail::Control::kAbort, __ATOMIC_RELAXED);
  }

  /// Shortens the timeout to two seconds, so that calls in flight can finish but a dead peer cannot hold
  /// them.
  void begin_closing() const noexcept {
    u32 none = detail::Control::kNone;
    __atomic_compare_exchange_n(&control()->request, &none, detail::Control::kClose, false, __ATOMIC_RELAXED,
                                __ATOMIC_RELAXED);
  }

  /// For make_view().
  void attach(View& view, std::shared_ptr<detail::LocalGroup> group) {
    detail::require(!log_, "monitor already serves a view: make a new one, and copy the view to share it");
    log_ = std::make_unique<detail::CallLog>(std::move(group));
    view.control = control();
    view.log = log_.get();
  }

 private:
  [[nodiscard]] detail::Control* control() const { return static_cast<detail::Control*>(memory_.get()); }

  arch::Allocation memory_;
  std::unique_ptr<detail::CallLog> log_;
};

QR_END_NAMESPACE
