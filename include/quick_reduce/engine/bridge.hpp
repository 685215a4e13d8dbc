// A rank's end of the sums across nodes: their memory, their failures, and a watch on how long they wait.
#pragma once

#include <quick_reduce/engine/background.hpp>
#include <quick_reduce/engine/cross_node.hpp>
#include <quick_reduce/engine/cross_step.hpp>
#include <quick_reduce/host/device_scope.hpp>
#include <quick_reduce/host/monitor.hpp>

QR_BEGIN_NAMESPACE
namespace detail {

class Bridge {
 public:
  /// `view` is of the node's group. It must stay valid until stop_watching().
  Bridge(const View& view, const NodeLayout& layout, std::size_t scratch_bytes)
      : view_(view),
        node_(layout.node),
        nodes_(layout.nodes()),
        scratch_bytes_(scratch_bytes),
        scratch_(arch::allocate(scratch_bytes + (header_slots(nodes_) + kMostTail) * sizeof(float),
                                Memory::kDevice)),
        state_(arch::allocate(sizeof(CrossState), Memory::kPinnedHost)) {
    *state() = {};
  }

  Bridge(const Bridge&) = delete;
  Bridge& operator=(const Bridge&) = delete;
  Bridge(Bridge&&) = delete;
  Bridge& operator=(Bridge&&) = delete;

  ~Bridge() {
    stop_watching();
    if (marks() % 2 == 1) give_up(ErrorCode::kAborted);
    if (failure().code != ErrorCode::kNone || node_failed_) abort_network();
    network_ = {};
    run_patiently(std::chrono::milliseconds(500), [device = view_.device, scratch = std::move(scratch_),
                                                   state = std::move(state_)]() mutable {
      use_device(device);
      arch::synchronize_device();
      scratch.reset();
      state.reset();
    });
  }

  /// Pieces are whole vectors of any type, and the values left over are the tail.
  static constexpr int kPieceMultiple = 8;
  static constexpr int kMostTail = kPieceMultiple * kMaxRanks;

  /// A kernel that waits for the network cannot watch the clock, so from now on a thread does.
  void connect(CrossNode network, std::chrono::milliseconds timeout) {
    require(static_cast<bool>(network.sum), "connect returned a CrossNode without a sum");
    network_ = std::move(network);
    timeout_ = timeout;
    watch_.emplace(kWatchPeriod, [this, last = Sighting{}]() mutable { return look(last); });
  }

  void stop_watching() {
    if (!watch_) return;
    watch_.reset();
    node_failed_ = has_node_failed();
  }

  [[nodiscard]] bool is_capturable() const { return network_.capturable; }

  /// The step for as much of `count` values as fits.
  template <class T>
  [[nodiscard]] CrossStep<T> step(std::size_t count, u64 tag) const {
    const std::size_t ranks = view_.world();
    const std::size_t room = scratch_bytes_ / sizeof(T) / kPieceMultiple * kPieceMultiple;
    const std::size_t piece = min(count / ranks / kPieceMultiple * kPieceMultiple, room);
    const std::size_t rest = count - piece * ranks;
    return {static_cast<T*>(scratch_.get()),
            state(),
            static_cast<i64>(piece),
            rest < kPieceMultiple * ranks ? static_cast<int>(rest) : 0,
            static_cast<u32>(hash(tag, count, kDtypeOf<T>) >> 32U),
            node_,
            nodes_};
  }

  template <class T>
  void sum(const CrossStep<T>& step, Stream stream) const {
    Kernel<begin_cross_kernel<T>>::launch(1, kHelperThreads, stream, view_, step);
    network_.sum(step.header, step.size(), kDtypeOf<T>, stream);
    Kernel<end_cross_kernel<T>>::launch(1, kHelperThreads, stream, view_, step);
  }

  /// Sums a bare header, and so counts the ranks that take part. It also makes the network's connections.
  void self_test() const {
    const auto stream = arch::make_stream();
    const auto bare = step<float>(0, 0);
    try {
      sum(bare, stream.get());
    } catch (const std::exception&) {
      check();
      give_up(ErrorCode::kAborted);
      throw;
    }
    arch::synchronize(stream.get());
    Array<float, 2> slots{};
    arch::copy(&slots, bare.header, sizeof(slots), stream.get());
    arch::synchronize(stream.get());
    check();
    require(slots[0] + slots[1] == static_cast<float>(nodes_), "the sum across nodes must be over ", nodes_,
            " ranks, one on each node, but was over ", slots[0] + slots[1]);
  }

  /// Throws if a sum has failed for a reason outside this node's group.
  void check() const {
    const auto [code, node] = failure();
    if (code == ErrorCode::kNone || node == node_) return;
    if (code == ErrorCode::kTimeout)
      throw Error(code, concat("node ", node_, " timed out waiting for another node"));
    if (code == ErrorCode::kMismatch) {
      throw Error(code,
                  "nodes made different calls: count, dtype, level and options must agree, and so must the "
                  "number of earlier calls, refused ones included");
    }
    throw Error(code, node >= 0 ? concat("node ", node, " has failed: its own ranks' errors say why")
                                : "the sum across nodes failed or was aborted");
  }

  /// Ends a sum that is waiting, and marks it as failed first so that nothing trusts what it leaves.
  void give_up(ErrorCode code, int node = -1) const noexcept {
    u32 none = 0;
    __atomic_compare_exchange_n(&state()->failure, &none, CrossFailure{code, node}.word(), false,
                                __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
    abort_network();
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kWatchPeriod{50};
  /// For the sum that carries the news of a node's failure.
  static constexpr std::chrono::seconds kGrace{2};

  struct Sighting {
    u32 marks = 0;
    u32 relays = 0;                          ///< Launched so far.
    Clock::time_point moved = Clock::now();  ///< When no sum was waiting.
    Clock::time_point well = Clock::now();   ///< When the node had not failed.
  };

  /// Gives up, and returns false, if a sum waits too long or has no hope.
  bool look(Sighting& last) const {
    const auto now = Clock::now();
    const u32 before = std::exchange(last.marks, marks());
    const bool waiting = last.marks == before && before % 2 == 1;
    if (!waiting) last.moved = now;
    if (now - last.moved > kGrace) relay_fault(last);
    if (!has_node_failed()) last.well = now;
    if (std::chrono::duration_cast<std::chrono::milliseconds>(now - last.moved - kGrace) > timeout_) {
      give_up(ErrorCode::kTimeout);
    } else if (waiting && network_.has_failed && network_.has_failed()) {
      give_up(ErrorCode::kAborted);
    } else if (now - last.well > kGrace) {
      give_up(ErrorCode::kAborted, node_);
    } else {
      return true;
    }
    return false;
  }

  /// A network may never tell a rank that its partner has given up, but its node-mates may know. Only one
  /// relay is under way at a time, so that launching it cannot block.
  void relay_fault(Sighting& last) const noexcept {
    if (__atomic_load_n(&state()->relays, __ATOMIC_RELAXED) != last.relays) return;
    ++last.relays;
    try {
      use_device(view_.device);
      Kernel<relay_fault_kernel<>>::launch(1, kHelperThreads, relay_stream_.get(), view_, state());
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // The timeout still ends the wait.
    }
  }

  [[nodiscard]] CrossState* state() const { return static_cast<CrossState*>(state_.get()); }
  [[nodiscard]] u32 marks() const { return __atomic_load_n(&state()->marks, __ATOMIC_RELAXED); }

  [[nodiscard]] CrossFailure failure() const {
    return CrossFailure::of(__atomic_load_n(&state()->failure, __ATOMIC_RELAXED));
  }

  [[nodiscard]] bool has_node_failed() const {
    return __atomic_load_n(&view_.control->fault, __ATOMIC_RELAXED) != 0;
  }

  void abort_network() const noexcept {
    if (network_.abort) network_.abort();
  }

  View view_;
  int node_;
  int nodes_;
  std::size_t scratch_bytes_;
  arch::Allocation scratch_;
  arch::Allocation state_;
  arch::OwnedStream relay_stream_ = arch::make_stream();
  CrossNode network_;
  std::chrono::milliseconds timeout_{};
  std::optional<Patrol> watch_;
  bool node_failed_ = false;
};

}  // namespace detail
QR_END_NAMESPACE
