// One rank of a group, for a caller who has addresses and run-time types, and holds the GIL.
#pragma once

#include "common/kernels.hpp"

#include "module.hpp"

#include <quick_reduce/engine/multi_node.hpp>
#include <quick_reduce/engine/tuned_plans.hpp>

#include <variant>

/// Of a tensor's data, or of a stream.
using Address = std::uintptr_t;

template <class Pointer>
Pointer from_address(Address address) {
  return reinterpret_cast<Pointer>(address);  // NOLINT(performance-no-int-to-ptr)
}

#if defined(QR_BACKEND_HOST)
inline constexpr bool kOnHost = true;
#else
inline constexpr bool kOnHost = false;
#endif

struct Member {
  /// vLLM's operators connect in two steps, which only a Communicator does.
  std::variant<qr::Communicator, qr::MultiNode> group;
  qr::TunedPlans plans;

  qr::Communicator& local() {
    auto* nodes = std::get_if<qr::MultiNode>(&group);
    return nodes != nullptr ? nodes->local() : std::get<qr::Communicator>(group);
  }

  /// Null within one node.
  qr::MultiNode* across_nodes() {
    auto* nodes = std::get_if<qr::MultiNode>(&group);
    return nodes != nullptr && nodes->layout().nodes() > 1 ? nodes : nullptr;
  }

  void check() {
    std::visit([](auto& any) { any.check(); }, group);
  }

  /// CPU tensors have no streams, so torch expects a call on them to have ended when it returns.
  void finish(qr::Stream stream) {
    if (!kOnHost) return;
    qr::arch::synchronize(stream);
    check();
  }
};

class Rank {
 public:
  template <class Group>
  explicit Rank(Group group) : member_(std::make_shared<Member>(Member{std::move(group), {}})) {}

  Rank(const Rank&) = delete;
  Rank& operator=(const Rank&) = delete;
  Rank(Rank&&) = delete;
  Rank& operator=(Rank&&) = delete;

  ~Rank() { close(); }

  /// Returns `work(member)`, without the GIL. If another thread closes meanwhile, the member lasts until
  /// then.
  template <class Work>
  auto run(Work work) const {
    qr::detail::require(is_open(), "the communicator has been closed");
    auto member = member_;
    const nb::gil_scoped_release released;
    return work(*std::exchange(member, {}));
  }

  [[nodiscard]] bool is_open() const { return member_ != nullptr; }

  void close() noexcept {
    auto member = std::move(member_);
    const nb::gil_scoped_release released;
    member.reset();
  }

 private:
  std::shared_ptr<Member> member_;
};

void bind_collectives(nb::class_<Rank>& rank);
void bind_tuner(nb::class_<Rank>& rank);
