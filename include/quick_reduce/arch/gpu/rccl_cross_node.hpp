// The sum across nodes by RCCL or NCCL.
#pragma once

#include <quick_reduce/arch/gpu/rccl.hpp>
#include <quick_reduce/engine/background.hpp>
#include <quick_reduce/engine/cross_node.hpp>
#include <quick_reduce/host/device_scope.hpp>

#include <atomic>

QR_BEGIN_NAMESPACE
namespace arch {

/// Ending a communicator waits for its kernels and for the graphs that captured it, so that has a thread.
class RcclSum : public std::enable_shared_from_this<RcclSum> {
 public:
  RcclSum(const ncclUniqueId& id, int node, int nodes) {
    check_rccl(ncclCommInitRank(&communicator_, nodes, id, node));
  }

  RcclSum(const RcclSum&) = delete;
  RcclSum& operator=(const RcclSum&) = delete;
  RcclSum(RcclSum&&) = delete;
  RcclSum& operator=(RcclSum&&) = delete;

  ~RcclSum() {
    if (aborted_) return;
    detail::run_patiently(kPatience, [device = device_, communicator = communicator_] {
      detail::use_device(device);
      ncclCommDestroy(communicator);
    });
  }

  void sum(void* data, std::size_t count, Dtype dtype, Stream stream) {
    const std::scoped_lock lock(enqueueing_);
    if (aborted_) throw Error(ErrorCode::kAborted, "the sum across nodes was aborted");
    check_rccl(ncclAllReduce(data, data, count, rccl_type(dtype), ncclSum, communicator_, stream));
  }

  bool has_failed() noexcept {
    const std::unique_lock lock(enqueueing_, std::try_to_lock);
    ncclResult_t status = ncclSuccess;
    return lock && !aborted_ && ncclCommGetAsyncError(communicator_, &status) == ncclSuccess &&
           status != ncclSuccess;
  }

  /// Aborting frees the communicator, so it lets a call finish enqueueing. One that takes long is waiting for
  /// a lost peer, and only the abort ends that.
  void abort() noexcept {
    if (aborted_.exchange(true)) return;
    detail::run_patiently(kPatience, [self = shared_from_this()] {
      detail::use_device(self->device_);
      if (self->enqueueing_.try_lock_for(kPatience)) self->enqueueing_.unlock();
      ncclCommAbort(self->communicator_);
    });
  }

 private:
  static constexpr std::chrono::seconds kPatience{2};

  int device_ = current_device();
  ncclComm_t communicator_ = nullptr;
  std::timed_mutex enqueueing_;
  std::atomic<bool> aborted_{false};
};

}  // namespace arch

/// For a MultiNode whose calls only enqueue, and can be captured. It makes a communicator for each local
/// rank.
inline Connect rccl_cross_node() {
  return [](const NodeLayout& layout, const AllGather& all_gather) {
    ncclUniqueId own{};
    if (layout.node == 0) arch::check_rccl(ncclGetUniqueId(&own));
    const ncclUniqueId id =
        detail::gather(all_gather, layout.world(), own)[layout.ranks[0][layout.local_rank]];
    const auto rccl = std::make_shared<arch::RcclSum>(id, layout.node, layout.nodes());
    const auto sum = [rccl](void* data, std::size_t count, Dtype dtype, Stream stream) {
      rccl->sum(data, count, dtype, stream);
    };
    return CrossNode{sum, [rccl] { rccl->abort(); }, true, [rccl] { return rccl->has_failed(); }};
  };
}

QR_END_NAMESPACE
