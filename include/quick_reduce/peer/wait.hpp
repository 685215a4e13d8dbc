// The only loop in which the library waits, and the way a failure reaches everyone who might be in it.
#pragma once

#include <quick_reduce/arch/device.hpp>
#include <quick_reduce/peer/fault.hpp>
#include <quick_reduce/peer/view.hpp>

QR_BEGIN_NAMESPACE
namespace detail {

QR_DEVICE Fault group_fault(const View& view) {
  return Fault(arch::load_relaxed(&view.own_at<Header>(0)->fault));
}

/// Tells this rank's host and, unless the group has failed already, every rank's kernels.
QR_DEVICE void report(const View& view, Fault fault) {
  const Fault earlier = group_fault(view);
  arch::store_relaxed(&view.control->fault, (earlier ? earlier : fault).word());
  if (earlier) return;
  QR_NO_UNROLL
  for (int rank = 0; rank < view.world(); ++rank) {
    arch::store_relaxed(&view.at<Header>(rank, 0)->fault, fault.word());
  }
}

/// Polls `ready()` until it holds or there is a reason to give up. Now and then it asks `inspect()` for such a reason.
/// Where there is none, that returns a timeout that names the rank to blame, in case time runs out.
template <class Ready, class Inspect>
QR_DEVICE Fault wait_until(const View& view, u64 timeout_ticks, Ready ready, Inspect inspect) {
  constexpr u32 kSpinsPerInspection = 128;
  constexpr u32 kSpinsPerHostPoll = 2048;  // About a millisecond: these reads cross PCIe.
  u64 since = 0;
  for (u32 spins = 1;; ++spins) {
    if (ready()) return {};
    arch::relax(spins);
    if (!QR_RARELY(spins % kSpinsPerInspection == 0)) continue;
    if (const Fault fault = group_fault(view)) return fault;
    const Fault suspicion = inspect();
    if (suspicion.code() != ErrorCode::kTimeout) return suspicion;
    if (spins % kSpinsPerHostPoll != 0) continue;

    const u64 now = arch::clock();
    if (since == 0) since = now;
    const u32 request = arch::load_relaxed(&view.control->request);
    if (request == Control::kAbort || (request == Control::kClose && now - since > view.close_ticks)) {
      return {ErrorCode::kAborted, view.rank, view.rank};
    }
    if (now - since > timeout_ticks) return suspicion;
  }
}

}  // namespace detail
QR_END_NAMESPACE
