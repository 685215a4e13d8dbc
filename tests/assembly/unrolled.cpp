// One step of the pipeline at eight ranks with no loop left, so that check.py's static count of its instructions is
// what a thread executes for one packet of each shard.
#include <quick_reduce/arch/backend.hpp>

#undef QR_NO_UNROLL
#define QR_NO_UNROLL QR_UNROLL

#include <quick_reduce/block/pipelined.hpp>
#include <quick_reduce/codec/int.hpp>

namespace qr = quick_reduce;
using T = qr::Bfloat16;

template <int Bits, class Cast>
QR_KERNEL void QR_LAUNCH_BOUNDS(256, 2) step(qr::View view, const T* input, T* output, qr::u32 tile) {
  using Codec = qr::CodecFor<qr::Int<Bits>, T, Cast>;
  constexpr int kLanes = 256;
  view.layout.world = 8;
  view.rank = 3;
  const qr::Place place{qr::this_flat_place().thread & (kLanes - 1), kLanes, qr::this_flat_place().block, 1};
  qr::Channel channel(view, qr::block_shared<qr::ChannelStorage>(), place);
  // So long that no packet can be ragged.
  const qr::Partition partition(qr::Operation::kAllReduce, qr::i64{1} << 46U, 8);
  const auto route = qr::detail::make_route<Codec, T>(0, partition, 1, kLanes, 1);
  auto load = [&](const auto& span) { return span.load(input); };
  auto store = [&](const auto& span, const auto& values) { span.store(output, values); };
  const qr::detail::Stages<Codec, T, decltype(load), decltype(store)> stages{channel, route, load, store};
  stages.scatter_and_gather(0, place.thread, qr::i64{tile} + kLanes, kLanes, tile, kLanes);
  stages.reduce_tile(tile, kLanes);
}

template QR_KERNEL void step<8, qr::NoCast>(qr::View, const T*, T*, qr::u32);
template QR_KERNEL void step<6, qr::NoCast>(qr::View, const T*, T*, qr::u32);
template QR_KERNEL void step<4, qr::NoCast>(qr::View, const T*, T*, qr::u32);
template QR_KERNEL void step<8, qr::CastBf16ToFp16>(qr::View, const T*, T*, qr::u32);
