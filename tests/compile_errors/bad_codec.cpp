// Six flawed codecs in real calls. Each must give one error, which says what is wrong.
#include <quick_reduce/quick_reduce.hpp>

#include "../../examples/tutorial/byte_codec.hpp"

struct Empty {};

struct OddValues : ByteCodec {
  static constexpr int kValues = 24;
};

struct OddBytes : ByteCodec {
  static constexpr int kBytes = 19;
};

struct OnlyForFloats : ByteCodec {
  static qr::Packet<kBytes> encode(const qr::Values<float, kValues>& values);
};

struct WithoutWeight : ByteCodec {
  static qr::Values<float, kValues> decode(const qr::Packet<kBytes>& packet);
};

struct WithoutMagnitude : ByteCodec {
  static void magnitude();
};

template <class... Codecs>
void use(const qr::View& view, qr::Half* tensor) {
  (qr::all_reduce<Codecs>(view, tensor, tensor, 1, nullptr), ...);
  (qr::all_reduce_rms_norm<Codecs>(view, qr::RmsNorm<qr::Half>(), nullptr), ...);
}

template void use<Empty, OddValues, OddBytes, OnlyForFloats, WithoutWeight, WithoutMagnitude>(const qr::View&,
                                                                                              qr::Half*);
