// Packets as plain bytes with no overhead. What is sent before a Channel::handshake() is received after it.
#pragma once

#include <quick_reduce/peer/channel.hpp>

QR_BEGIN_NAMESPACE
namespace detail {

/// How many lanes' packets of `bytes` fit into one step.
QR_HOST_DEVICE constexpr int payload_capacity(const Layout& layout, int bytes) {
  return static_cast<int>(layout.slot_bytes / bytes);
}

/// One lane's packets in one step. The buffer follows the channel's count of handshakes, so a step writes the one
/// that its peers finished reading before the last handshake, also from one call to the next.
template <class Packet, int Bytes>
class PayloadMail {
 public:
  QR_DEVICE PayloadMail(Channel& channel, int lane, int lanes)
      : view_(channel.view()), buffer_(channel.counters().steps % 2), lane_(lane), lanes_(lanes) {}

  QR_DEVICE void send(Phase phase, int peer, const Packet& packet) const {
    const u32 slot = view_.layout.slot(block_index(), buffer_, phase, Layout::seat(view_.rank, peer));
    for_each_piece(slot, [&](auto piece, int word, u32 offset) {
      memcpy(&piece, &packet.words[word], sizeof(piece));
      arch::store_payload(view_.workspaces[peer], offset, piece);
    });
  }

  /// What ranks `first` to `first + Count - 1` sent in the step before. Entries for this rank and for ranks that do
  /// not exist mean nothing.
  template <int Count>
  QR_DEVICE Array<Packet, Count> receive(Phase phase, int first) const {
    Array<Packet, Count> packets{};
    QR_UNROLL
    for (int j = 0; j < Count; ++j) {
      if (first + j == view_.rank || first + j >= view_.world()) continue;
      const u32 slot = view_.layout.slot(block_index(), buffer_ ^ 1U, phase, Layout::seat(first + j, view_.rank));
      for_each_piece(slot, [&](auto piece, int word, u32 offset) {
        piece = arch::load_payload<decltype(piece)>(view_.workspaces[view_.rank], offset);
        if constexpr (sizeof(piece) < sizeof(u32)) {
          packets[j].words[word] = piece;
        } else {
          memcpy(&packets[j].words[word], &piece, sizeof(piece));
        }
      });
    }
    return packets;
  }

 private:
  /// Cuts a packet into the widest pieces. The same piece of neighbouring lanes is adjacent, so that a wave writes
  /// whole lines.
  template <class Visit>
  QR_DEVICE void for_each_piece(u32 slot, Visit visit) const {
    const auto cut = [&](auto piece, int byte) {
      visit(piece, byte / 4, slot + byte * lanes_ + lane_ * u32{sizeof(piece)});
    };
    QR_UNROLL
    for (int byte = 0; byte + 16 <= Bytes; byte += 16) cut(Vector{}, byte);
    if constexpr (Bytes % 16 >= 8) cut(u64{}, Bytes / 16 * 16);
    if constexpr (Bytes % 8 >= 4) cut(u32{}, Bytes / 8 * 8);
    if constexpr (Bytes % 4 >= 2) cut(u16{}, Bytes / 4 * 4);
  }

  const View& view_;
  u32 buffer_;
  u32 lane_;
  u32 lanes_;
};

}  // namespace detail
QR_END_NAMESPACE
