// The only loop in which the library waits, and the way a failure reaches everyone who might be in it.
#pragma once

#include <quick_reduce/arch/device.hpp>
#include <quick_reduce/peer/fault.hpp>
#include <quick_reduce/peer/view.hpp>

QR_BEGIN_NAMESPACE
namespace detail {

inline constexpr int kNobody = -1;

QR_DEVICE Fault group_fault(const View& view) {
  return Fault(arch::load_relaxed(&view.at<Header>(view.rank, 0)->fault));
}

/// Tells this rank's host and, unless the group has failed already, every rank's kernels.
QR_DEVICE void report(const View& view, Fault fault) {
  const Fault earlier = group_fault(view);
  arch::store_relaxed(&view.control->fault, (earlier ? earlier : fault).word());
  if (earlier) return;
  for (int rank = 0; rank < view.world(); ++rank) {
    arch::store_relaxed(&view.at<Header>(rank, 0)->fault, fault.word());
  }
}

/// Polls `missing()`, which names a rank still awaited, until it says kNobody. Now and then it asks
/// `inspect(rank)`, which may know a reason to give up or a better rank to blame.
template <class Missing, class Inspect>
QR_DEVICE Fault wait_until(const View& view, Missing missing, Inspect inspect) {
  constexpr u32 kSpinsPerInspection = 128;
  constexpr u32 kSpinsPerHostPoll = 2048;  // About a millisecond: these reads cross PCIe.
  u64 since = 0;
  for (u32 spins = 1;; ++spins) {
    int rank = missing();
    if (rank == kNobody) return {};
    arch::relax(spins);
    if (spins % kSpinsPerInspection != 0) continue;
    if (const Fault fault = group_fault(view)) return fault;
    if (const Fault fault = inspect(rank)) return fault;
    if (spins % kSpinsPerHostPoll != 0) continue;

    const u64 now = arch::clock();
    if (since == 0) since = now;
    const u32 request = arch::load_relaxed(&view.control->request);
    if (request == Control::kAbort || (request == Control::kClose && now - since > view.close_ticks)) {
      return {ErrorCode::kAborted, view.rank, view.rank};
    }
    if (now - since > view.timeout_ticks) return {ErrorCode::kTimeout, rank, view.rank};
  }
}

}  // namespace detail
QR_END_NAMESPACE
