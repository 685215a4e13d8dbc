// Every offset in a rank's workspace.
//
//   workspace = Header, then one channel for each block of a grid
//   channel   = Signals | words (2 buffers) | payload (2 buffers x 2 phases x a slot for each peer)
//
// Peers write into a workspace and only its owner reads it. No boundary depends on the message, the codec or the
// launch shape, so a rank that has gone on to the next call cannot disturb one that is finishing the last.
#pragma once

#include <quick_reduce/core/basics.hpp>

QR_BEGIN_NAMESPACE
namespace detail {

inline constexpr u32 kLineBytes = 128;

/// Two-shot's two messages: a rank's contribution to a shard's owner, and the owner's sum to everyone.
enum class Phase : u8 { kScatter, kGather };

struct Header {
  alignas(kLineBytes) Array<std::byte, kLineBytes> stamp;  ///< Who owns the workspace. Only hosts read it.
  alignas(kLineBytes) u32 fault;                           ///< The group's first failure. Any rank writes it.
};

struct Signals {
  alignas(kLineBytes) Array<Array<u64, kMaxRanks>, 2> signatures;  ///< By the call's parity, then by sender.
  alignas(kLineBytes) Array<u32, kMaxRanks> steps;                 ///< Handshakes that each rank has reached.
  alignas(kLineBytes) u64 counters;                                ///< The owner's own, between kernels.
};

}  // namespace detail

struct Layout {
  int world = 0;
  int channels = 0;      ///< The most blocks a grid may have.
  u32 word_bytes = 0;    ///< One buffer of self-validating words.
  u32 slot_bytes = 0;    ///< One sender's payload for one phase of one step.
  u32 channel_bytes = 0;

  /// The smallest channel: it holds a 512-byte packet from each of seven peers in either protocol.
  static constexpr u32 kMinChannelBytes = 96 << 10;

  /// Divides `bytes`, which must hold the header and `channels` of the smallest size.
  static constexpr Layout divide(int world, int channels, u32 bytes) {
    using detail::kLineBytes;
    const u32 share = (bytes - sizeof(detail::Header)) / channels / kLineBytes * kLineBytes;
    const u32 room = share - sizeof(detail::Signals);
    Layout layout{world, channels, room / 8 / kLineBytes * kLineBytes, 0, share};
    layout.slot_bytes = (room - 2 * layout.word_bytes) / (4 * layout.senders()) / kLineBytes * kLineBytes;
    return layout;
  }

  [[nodiscard]] QR_HOST_DEVICE constexpr int senders() const { return detail::max(world - 1, 1); }

  /// Where `sender` comes among those who write to `receiver`.
  static QR_HOST_DEVICE constexpr u32 seat(int sender, int receiver) { return sender - (sender > receiver ? 1 : 0); }

  [[nodiscard]] QR_HOST_DEVICE constexpr u32 signals(int channel) const {
    return sizeof(detail::Header) + channel * channel_bytes;
  }

  [[nodiscard]] QR_HOST_DEVICE constexpr u32 words(int channel, u32 buffer) const {
    return signals(channel) + sizeof(detail::Signals) + buffer * word_bytes;
  }

  [[nodiscard]] QR_HOST_DEVICE constexpr u32 slot(int channel, u32 buffer, detail::Phase phase, u32 seat) const {
    return words(channel, 2) + ((buffer * 2 + static_cast<u32>(phase)) * senders() + seat) * slot_bytes;
  }
};

QR_END_NAMESPACE
