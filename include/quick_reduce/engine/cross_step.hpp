// The kernels around a sum across nodes. A network library knows nothing of a node's failure, or of ranks
// that disagree, so a header of zeros and ones is summed along with the shard:
//
//   | two slots for each bit of the call's tag | a slot for each node | the rank's piece | the tail |
//
// A node sets the slot that matches each bit, and its own if it has failed. In any precision, a slot of the
// sum is zero only if no node set it.
#pragma once

#include <quick_reduce/cast/values.hpp>
#include <quick_reduce/peer/wait.hpp>

QR_BEGIN_NAMESPACE
namespace detail {

/// Pinned host memory, which a rank's kernels and its host threads share.
struct CrossState {
  u32 marks;    ///< Counts the starts and ends of sums, so it is odd during one.
  u32 failure;  ///< A CrossFailure's word, or 0.
  u32 relays;   ///< Counts the runs of relay_fault_kernel.
};

struct CrossFailure {
  ErrorCode code;
  int node;  ///< The one at fault, or -1.

  [[nodiscard]] QR_HOST_DEVICE u32 word() const {
    return static_cast<u32>(code) | static_cast<u32>(node + 1) << 8U;
  }
  static CrossFailure of(u32 word) {
    return {static_cast<ErrorCode>(word & 0xffU), static_cast<int>(word >> 8U) - 1};
  }
};

inline constexpr int kTagSlots = 64;

QR_HOST_DEVICE constexpr int header_slots(int nodes) { return round_up(kTagSlots + nodes, 8); }

template <class T>
struct CrossStep {
  T* header;
  CrossState* state;
  i64 piece;
  int tail;
  u32 tag;
  int node;
  int nodes;

  [[nodiscard]] QR_HOST_DEVICE T* values() const { return header + header_slots(nodes); }
  [[nodiscard]] QR_HOST_DEVICE i64 size() const { return header_slots(nodes) + piece + tail; }

  [[nodiscard]] QR_HOST_DEVICE bool is_own_tag(int slot) const {
    return slot < kTagSlots && (tag >> static_cast<u32>(slot / 2) & 1U) == static_cast<u32>(slot % 2);
  }

  [[nodiscard]] QR_DEVICE bool is_alarm(int slot) const {
    return !is_own_tag(slot) && to_float(header[slot]) != 0;
  }

  /// Returns whether a sum was under way.
  QR_DEVICE bool mark() const {  // NOLINT(modernize-use-nodiscard)
    const u32 marks = arch::load_relaxed(&state->marks);
    arch::store_relaxed(&state->marks, marks + 1);
    return marks % 2 == 1;
  }

  /// For a header with an alarm.
  [[nodiscard]] QR_DEVICE CrossFailure diagnose() const {
    for (int other = 0; other < nodes; ++other) {
      if (is_alarm(kTagSlots + other)) return {ErrorCode::kAborted, other};
    }
    return {ErrorCode::kMismatch, -1};
  }
};

/// Writes the header. Every rank of a node holds the node's sum of the tail, so all but the first drop
/// theirs.
template <class T>
QR_KERNEL void begin_cross_kernel(QR_ARGUMENT View view, CrossStep<T> step) {
  if (thread_index() == 0 && step.mark()) report(view, Fault(ErrorCode::kOverlap, view.rank, view.rank));
  sync_block();
  for (int slot = thread_index(); slot < header_slots(step.nodes); slot += block_size()) {
    const bool set =
        slot == kTagSlots + step.node ? static_cast<bool>(group_fault(view)) : step.is_own_tag(slot);
    step.header[slot] = from_float<T>(set ? 1 : 0);
  }
  for (int i = thread_index(); i < step.tail && view.rank > 0; i += block_size())
    step.values()[step.piece + i] = from_float<T>(-0.0F);
}

/// Tells the host of a failure of its node, when the rank's other kernels are held up behind a sum.
template <class = void>
QR_KERNEL void relay_fault_kernel(QR_ARGUMENT View view, CrossState* state) {
  if (thread_index() != 0) return;
  if (const Fault fault = group_fault(view)) report(view, fault);
  arch::store_relaxed(&state->relays, arch::load_relaxed(&state->relays) + 1);
}

/// If the sum is not to be trusted, fills it with NaN and fails the node's group.
template <class T>
QR_KERNEL void end_cross_kernel(QR_ARGUMENT View view, CrossStep<T> step) {
  u32& alarm = block_shared<u32>();
  if (thread_index() == 0) {
    step.mark();
    alarm = arch::load_relaxed(&step.state->failure);
  }
  sync_block();
  for (int slot = thread_index(); slot < kTagSlots + step.nodes; slot += block_size()) {
    if (step.is_alarm(slot)) arch::store_contended(&alarm, 1);
  }
  sync_block();
  if (alarm == 0) return;

  for (i64 i = thread_index(); i < step.piece + step.tail; i += block_size())
    step.values()[i] = from_float<T>(NAN);
  if (thread_index() != 0) return;
  // What went wrong on this node, its own group tells best.
  if (arch::load_relaxed(&step.state->failure) == 0 && !step.is_alarm(kTagSlots + step.node))
    arch::store_relaxed(&step.state->failure, step.diagnose().word());
  report(view, Fault(ErrorCode::kAborted, view.rank, view.rank));
}

}  // namespace detail
QR_END_NAMESPACE
