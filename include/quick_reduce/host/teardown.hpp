// Giving back a rank's memory without waiting for a dead peer, and without taking it from under a live one.
#pragma once

#include <quick_reduce/host/endpoint.hpp>

#include <future>
#include <list>
#include <thread>

QR_BEGIN_NAMESPACE
namespace detail {

/// Ranks close at different times, but an exported workspace may not be freed while another process has it
/// mapped. Such workspaces wait here, and go when this process next opens or closes a communicator.
class Graveyard {
 public:
  /// Never destroyed: the runtime may be gone by then.
  static Graveyard& get() {
    static auto* const kGraveyard = new Graveyard;
    return *kGraveyard;
  }

  void add(std::shared_ptr<Endpoint> endpoint) {
    const std::scoped_lock lock(mutex_);
    graves_.push_back({std::move(endpoint), Clock::now()});
  }

  void sweep() {
    std::list<Grave> graves;
    std::unique_lock lock(mutex_);
    graves.swap(graves_);
    lock.unlock();
    graves.remove_if(can_go);
    lock.lock();
    graves_.splice(graves_.end(), graves);
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::minutes kPresumedDead{10};

  struct Grave {
    std::shared_ptr<Endpoint> endpoint;
    Clock::time_point since;
  };

  static bool can_go(const Grave& grave) {
    try {
      return Clock::now() - grave.since > kPresumedDead || !grave.endpoint->is_imported();
    } catch (const Error&) {
      return false;
    }
  }

  std::mutex mutex_;
  std::list<Grave> graves_;
};

struct Holdings {
  std::shared_ptr<Endpoint> own;
  std::vector<std::shared_ptr<Endpoint>> local;
  std::vector<arch::Allocation> mappings;
};

/// Kernels must end before their memory goes, and only synchronizing the device covers those of graphs and
/// users.
inline void release(Holdings holdings) {
  // First, so that the workspace stays even if something below fails.
  Graveyard::get().add(holdings.own);
  use_device(holdings.own->device());
  arch::synchronize_device();
  holdings.own->mark(holdings.mappings, false);
  holdings.mappings.clear();
  // Ranks mostly close at about the same time.
  for (int tries = 0; tries < 100 && holdings.own->is_imported(); ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  Graveyard::get().sweep();
}

/// Cuts short the waits of the group's ranks in this process. Another group's kernel can still keep the
/// device busy for its whole timeout, so the rest happens on a thread that is left to finish alone if it
/// takes long.
inline void retire(Holdings holdings) noexcept {
  for (const auto& endpoint : holdings.local) endpoint->monitor().begin_closing();
  try {
    std::packaged_task<void(Holdings)> task(release);
    const std::future<void> done = task.get_future();
    std::thread thread(std::move(task), std::move(holdings));
    done.wait_for(std::chrono::seconds(3)) == std::future_status::ready ? thread.join() : thread.detach();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // Without a thread, `holdings` frees itself.
  }
}

}  // namespace detail
QR_END_NAMESPACE
