// Packets as self-validating words: seven bytes of payload and a one-byte tag in each atomic 8-byte store. A word
// shows by itself that it has arrived, so there is no fence, and no payload can be mistaken for a signal.
#pragma once

#include <quick_reduce/peer/channel.hpp>

QR_BEGIN_NAMESPACE
namespace detail {

QR_HOST_DEVICE constexpr int tagged_words(int bytes) { return ceil_div(bytes, 7); }

/// How many lanes' packets of `bytes` fit into one exchange.
QR_HOST_DEVICE constexpr int word_capacity(const Layout& layout, int bytes, int phases) {
  return static_cast<int>(layout.word_bytes / (sizeof(u64) * tagged_words(bytes) * phases * layout.senders()));
}

/// One exchange of packets of `Bytes` bytes. Make it on every thread, between Channel::begin() and agree().
template <class Packet, int Bytes>
class WordMail {
 public:
  /// This thread uses `lane`, of `lanes` that each sender has in each phase.
  QR_DEVICE WordMail(Channel& channel, int lane, int lanes) : channel_(channel), lanes_(lanes) {
    if (channel.counters().epoch == kEpochs) clear();
    const u32 epoch = channel.counters().epoch++;
    tag_ = (epoch / 2 + 1) << 24U;
    offset_ = channel.view().layout.words(block_index(), epoch % 2) + lane * sizeof(u64);
  }

  QR_DEVICE void send(Phase phase, int peer, const Packet& packet) const {
    u64* to = address(phase, channel_.rank(), peer);
    QR_UNROLL
    for (int i = 0; i < kWords; ++i) {
      const u32 high = (bits_at(packet, 56 * i + 32) & 0xffffffU) | tag_;
      arch::store_relaxed(to + i * lanes_, bits_at(packet, 56 * i) | u64{high} << 32U);
    }
  }

  /// The packets of ranks `first` to `first + Count - 1`, all polled at once. Entries for this rank and for ranks
  /// that do not exist mean nothing, and neither does any after a fault.
  template <int Count>
  QR_DEVICE Array<Packet, Count> receive(Phase phase, int first) const {
    Array<Array<u64, kWords>, Count> words;
    QR_UNROLL
    for (int i = 0; i < Count * kWords; ++i) words[i / kWords][i % kWords] = u64{tag_} << 32U;
    channel_.wait([&] {
      QR_UNROLL
      for (int j = 0; j < Count; ++j) {
        if (first + j == channel_.rank() || first + j >= channel_.world()) continue;
        const u64* from = address(phase, first + j, channel_.rank());
        QR_UNROLL
        for (int i = 0; i < kWords; ++i) words[j][i] = arch::load_relaxed(from + i * lanes_);
      }
      int missing = kNobody;
      QR_UNROLL
      for (int j = 0; j < Count; ++j) missing = arrived(words[j]) ? missing : first + j;
      return missing;
    });
    Array<Packet, Count> packets;
    QR_UNROLL
    for (int j = 0; j < Count; ++j) packets[j] = unpack(words[j]);
    return packets;
  }

 private:
  static constexpr int kWords = tagged_words(Bytes);
  /// Two buffers, each of which goes through the tags 1 to 255.
  static constexpr u32 kEpochs = 2 * 255;

  /// Before a tag is used again, no word may still carry it, however long that word has been idle.
  QR_DEVICE void clear() {
    const Layout& layout = channel_.view().layout;
    const u32 end = layout.words(block_index(), 2);
    for (u32 at = layout.words(block_index(), 0) + thread_index() * sizeof(u64); at < end && channel_.ok();
         at += block_size() * sizeof(u64)) {
      arch::store_relaxed(channel_.view().template at<u64>(channel_.rank(), at), u64{0});
    }
    channel_.handshake();
    channel_.counters().epoch = 0;
  }

  /// Word i of neighbouring lanes is adjacent, so that a wave writes whole lines.
  [[nodiscard]] QR_DEVICE u64* address(Phase phase, int sender, int receiver) const {
    const View& view = channel_.view();
    const u32 box = static_cast<u32>(phase) * view.layout.senders() + Layout::seat(sender, receiver);
    return view.at<u64>(receiver, offset_ + box * lanes_ * u32{kWords * sizeof(u64)});
  }

  [[nodiscard]] QR_DEVICE bool arrived(const Array<u64, kWords>& words) const {
    u32 difference = 0;
    QR_UNROLL
    for (int i = 0; i < kWords; ++i) difference |= static_cast<u32>(words[i] >> 32U) ^ tag_;
    return difference < 1U << 24U;
  }

  /// 32 bits of the packet, which is followed by zeros.
  static QR_DEVICE u32 bits_at(const Packet& packet, int bit) {
    const auto word = [&](int i) { return u64{i < Packet::kWords ? packet.words[i] : 0}; };
    return static_cast<u32>((word(bit / 32) | word(bit / 32 + 1) << 32U) >> (bit % 32));
  }

  static QR_DEVICE Packet unpack(const Array<u64, kWords>& words) {
    const auto payload = [&](int i) { return i < kWords ? words[i] & (~u64{0} >> 8U) : 0; };
    Packet packet;
    QR_UNROLL
    for (int i = 0; i < Packet::kWords; ++i) {
      const int word = 32 * i / 56;
      const int bit = 32 * i % 56;
      packet.words[i] = static_cast<u32>(payload(word) >> bit | payload(word + 1) << (56 - bit));
    }
    return packet;
  }

  Channel& channel_;
  int lanes_;
  u32 tag_;  ///< In the top byte.
  u32 offset_;
};

}  // namespace detail
QR_END_NAMESPACE
