// A block's connection to the block of the same index on every other rank.
#pragma once

#include <quick_reduce/core/hash.hpp>
#include <quick_reduce/peer/wait.hpp>

QR_BEGIN_NAMESPACE
namespace detail {

/// What a channel remembers between kernels. It lives on the device, so that a replayed graph goes on counting.
/// Ranks are never more than one call or step apart, so short counters that wrap are enough.
struct Counters {
  /// In place of the counters while a kernel holds the channel. No epoch gets this high.
  static constexpr u64 kTaken = ~u64{0};

  u32 ticket;  ///< Of the last eager launch that held the channel.
  u16 epoch;   ///< Exchanges of self-validating words since their buffers were cleared.
  u8 calls;
  u8 steps;  ///< Handshakes.
};

}  // namespace detail

/// Shared memory for a Channel. It needs no initializing.
struct ChannelStorage {
  u64 counters;
  Array<u32, 2> faults;
};

/// Make one in each kernel, on every thread of the block, and pass it to the collectives in `block::`. They contain
/// block barriers, so all threads call them together. After a failure they return false at once, and the failure
/// is reported to the host and the peers when the channel goes out of scope.
class Channel {
 public:
  /// `view` must outlive the channel: pass the kernel's argument. Ranks whose `tag`s differ get a mismatch error.
  QR_DEVICE Channel(const View& view, ChannelStorage& storage, u64 tag = 0)
      : view_(view), storage_(storage), tag_(detail::hash(tag)) {}

  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  Channel(Channel&&) = delete;
  Channel& operator=(Channel&&) = delete;

  QR_DEVICE ~Channel() {
    if (thread_index() != 0) return;
    if (fault_) detail::report(view_, fault_);
    if (held_) arch::unclaim(&signals(rank()).counters, detail::bit_cast<u64>(counters_));
  }

  [[nodiscard]] QR_DEVICE const View& view() const { return view_; }
  [[nodiscard]] QR_DEVICE int rank() const { return view_.rank; }
  [[nodiscard]] QR_DEVICE int world() const { return view_.world(); }
  /// Between collectives, the same on every thread of the block.
  [[nodiscard]] QR_DEVICE Fault fault() const { return fault_; }
  [[nodiscard]] QR_DEVICE bool ok() const { return !fault_; }

  // The rest is for those who write protocols.

  [[nodiscard]] QR_DEVICE detail::Counters& counters() { return counters_; }

  QR_DEVICE void fail(ErrorCode code) {
    if (ok()) fault_ = Fault(code, rank(), rank());
  }

  /// Starts a call by telling every rank what this one is about to do. All protocols post at the same address,
  /// so ranks notice a disagreement whatever they disagree on.
  QR_DEVICE void begin(u64 description) {
    signature_ = detail::hash(description + tag_ + grid_size()) & ~u64{0xff};
    if (!opened_) open();
    signature_ |= ++counters_.calls;
    for (int peer = thread_index(); peer < world() && ok(); peer += block_size()) {
      arch::store_relaxed(signature_slot(peer, rank()), signature_);
    }
  }

  /// Polls `missing()` until it returns kNobody instead of a rank, or this thread has a fault.
  template <class Missing>
  QR_DEVICE void wait(Missing missing) {
    if (!ok()) return;
    const auto poll = [&] {
      // Looking here saves agree() a trip to memory.
      if (thread_index() < world()) heard_ = arch::load_relaxed(signature_slot(rank(), thread_index()));
      return missing();
    };
    fault_ = detail::wait_until(view_, poll, [&](int& blamed) { return inspect(blamed); });
  }

  /// Waits until every rank has begun the same call. Nothing received may be trusted before that. Since each block
  /// hears from every peer in every call, no rank gets more than one call ahead, and two buffers suffice.
  QR_DEVICE bool agree() {
    for (int peer = thread_index(); peer < world(); peer += block_size()) {
      if (peer == thread_index() && heard_ == signature_) continue;
      wait([&] { return arch::load_relaxed(signature_slot(rank(), peer)) == signature_ ? detail::kNobody : peer; });
    }
    return vote();
  }

  /// A barrier across ranks. What any thread wrote to a workspace before it, its owner can read after it.
  /// The block must be of one mind on entry: call it after begin(), agree() or another handshake.
  QR_DEVICE bool handshake() {
    arch::drain();
    sync_block();
    const u8 step = ++counters_.steps;
    // Every lane of a wave posts before any of them polls.
    for (int peer = thread_index(); peer < world() && ok(); peer += block_size()) {
      arch::store_release(&signals(peer).steps[rank()], step);
    }
    arch::converge();
    for (int peer = thread_index(); peer < world() && ok(); peer += block_size()) {
      const u32* flag = &signals(rank()).steps[peer];
      // The peer is one step behind, level, or one ahead.
      wait([&] { return static_cast<u8>(arch::load_relaxed(flag) + 1) == step ? peer : detail::kNobody; });
      arch::acquire(flag);
    }
    return agree();
  }

 private:
  [[nodiscard]] QR_DEVICE detail::Signals& signals(int owner) const {
    return *view_.at<detail::Signals>(owner, view_.layout.signals(block_index()));
  }

  [[nodiscard]] QR_DEVICE u64* signature_slot(int owner, int sender) const {
    return &signals(owner).signatures[counters_.calls % 2][sender];
  }

  /// Takes the channel. Put off until the first call, so that it overlaps the caller's first loads.
  QR_DEVICE void open() {
    using detail::Counters;
    if (thread_index() == 0) {
      const bool fits = grid_size() <= view_.layout.channels;
      const u64 counters = fits ? arch::claim(&signals(rank()).counters, Counters::kTaken) : Counters::kTaken;
      const Fault earlier = detail::group_fault(view_);
      if (earlier) fault_ = earlier;
      if (counters == Counters::kTaken) fail(fits ? ErrorCode::kOverlap : ErrorCode::kCapacity);
      storage_ = {counters, {fault_.word(), fault_.word()}};
    }
    sync_block();
    opened_ = true;
    held_ = storage_.counters != Counters::kTaken;
    counters_ = detail::bit_cast<Counters>(storage_.counters);
    fault_ = Fault(storage_.faults[0]);
  }

  /// A block barrier after which every thread has the fault of any. Alternating between two words keeps a fast
  /// thread's next vote from reaching a slow thread's reading of this one.
  QR_DEVICE bool vote() {
    ballot_ ^= 1U;
    u32& ballot = storage_.faults[static_cast<int>(ballot_)];
    if (fault_) arch::store_contended(&ballot, fault_.word());
    sync_block();
    fault_ = Fault(ballot);
    return ok();
  }

  /// A rank that has not even begun the call is more to blame than one that is waiting for it too.
  QR_DEVICE Fault inspect(int& blamed) const {
    QR_NO_UNROLL
    for (int peer = world() - 1; peer >= 0; --peer) {
      const u64 theirs = arch::load_relaxed(signature_slot(rank(), peer));
      if (static_cast<u8>(theirs) != counters_.calls) {
        blamed = peer;
      } else if (theirs != signature_) {
        return {ErrorCode::kMismatch, peer, rank()};
      }
    }
    return {};
  }

  const View& view_;
  ChannelStorage& storage_;
  u64 tag_;
  u64 signature_ = 0;  ///< 56 bits of hash, and the number of the call.
  u64 heard_ = 0;      ///< The last signature seen from rank thread_index().
  detail::Counters counters_{};
  Fault fault_;
  u32 ballot_ = 0;
  bool opened_ = false;
  bool held_ = false;
};

QR_END_NAMESPACE
