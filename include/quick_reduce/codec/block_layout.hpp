// The packet of a block-scaled codec: 32 codes of `Bits` bits, then 16 bits of scale.
#pragma once

#include <quick_reduce/codec/bit_packing.hpp>
#include <quick_reduce/codec/contract.hpp>

QR_BEGIN_NAMESPACE
namespace detail {

/// Codes move in pairs, as in BitPacking. With a `LaneBits` of 2 * Bits, each lane holds two of them.
template <int Bits, int LaneBits = Bits>
struct BlockLayout {
  static constexpr int kValues = 32;
  static constexpr int kBytes = kValues * Bits / 8 + 2;
  static constexpr int kPairs = kValues / 2 * Bits / LaneBits;

  /// `pair(i)` gives the i-th pair of lanes.
  template <class Pair>
  static QR_HOST_DEVICE Packet<kBytes> pack(Pair pair, u32 scale_bits) {
    Packet<kBytes> packet{};
    QR_UNROLL
    for (int i = 0; i < kPairs; ++i) BitPacking<LaneBits>::put(packet.words, i, pair(i));
    packet.words[Bits] = scale_bits;
    return packet;
  }

  static QR_HOST_DEVICE auto field(const Packet<kBytes>& packet, int i) {
    return BitPacking<LaneBits>::get(packet.words, i);
  }

  static QR_HOST_DEVICE u32 scale_bits(const Packet<kBytes>& packet) { return packet.words[Bits]; }
};

}  // namespace detail
QR_END_NAMESPACE
