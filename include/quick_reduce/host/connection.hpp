// A rank's endpoint together with its mappings of the others', from set-up to teardown.
#pragma once

#include <quick_reduce/host/bootstrap.hpp>
#include <quick_reduce/host/teardown.hpp>

QR_BEGIN_NAMESPACE
namespace detail {

class Connection {
 public:
  Connection(int rank, int world, const Config& config) : own_(Endpoint::create(rank, world, config)) {
    Graveyard::get().sweep();
  }

  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  Connection(Connection&&) = delete;
  Connection& operator=(Connection&&) = delete;

  ~Connection() { retire({std::move(own_), std::move(local_), std::move(mappings_)}); }

  [[nodiscard]] Endpoint& own() const { return *own_; }

  [[nodiscard]] HandleContents export_handle() const { return {own_->stamp(), own_->export_memory()}; }

  /// On failure nothing is kept, so it can be tried again.
  void open(const std::vector<HandleContents>& handles) {
    require(local_.empty(), "handles have been opened already");
    for (int rank = 0; rank < own_->stamp().world; ++rank)
      handles[rank].stamp.check("handle", rank, own_->stamp());

    const DeviceScope scope(own_->device());
    std::vector<std::shared_ptr<Endpoint>> local;
    std::vector<arch::Allocation> mappings;
    std::vector<void*> workspaces;
    for (const HandleContents& handle : handles) {
      if (handle.stamp.process == process_id()) {
        const Endpoint& endpoint = *local.emplace_back(Endpoint::find(handle.stamp));
        if (endpoint.device() != own_->device()) arch::enable_peer_access(endpoint.device());
        workspaces.push_back(endpoint.workspace());
      } else {
        workspaces.push_back(mappings.emplace_back(arch::import_memory(handle.ipc)).get());
      }
    }
    own_->attach(workspaces);
    own_->mark(mappings, true);
    local_ = std::move(local);
    mappings_ = std::move(mappings);
  }

  /// One thread may be setting up several ranks, so only the last of this process waits, for all of them.
  void self_test(std::chrono::milliseconds patience) const {
    own_->start_self_test(patience);
    if (std::all_of(local_.begin(), local_.end(),
                    [](const auto& endpoint) { return endpoint->has_started(); })) {
      for (const auto& endpoint : local_) endpoint->finish_self_test();
    }
  }

 private:
  std::shared_ptr<Endpoint> own_;
  std::vector<std::shared_ptr<Endpoint>> local_;  ///< The ranks in this process, this one too.
  std::vector<arch::Allocation> mappings_;        ///< The workspaces of the rest.
};

}  // namespace detail
QR_END_NAMESPACE
