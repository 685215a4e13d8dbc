// No payload is mistaken for a signal, and FP keeps every bit. This file is also built with fast math, so it
// instantiates its own kernels and compares bits only.
#include <quick_reduce/quick_reduce.hpp>

#include <doctest/doctest.h>

#include <numeric>

#include "common/buffer.hpp"
#include "common/elementwise.hpp"

namespace {

using Bits = std::vector<qr::u16>;

/// Runs `call(communicator, input, output, stream, options)` on three ranks, and returns rank 1's output.
template <class Call>
Bits run(const std::vector<Bits>& inputs, std::size_t output_size, qr::Algorithm algorithm, Call call) {
  auto group = qr::Communicator::create_group({0, 0, 0});
  std::vector<qr::arch::OwnedStream> streams;
  std::vector<common::Buffer<qr::u16>> buffers;
  for (const Bits& input : inputs) {
    buffers.emplace_back(input, streams.emplace_back(qr::arch::make_stream()).get());
    buffers.emplace_back(output_size);
  }
  qr::Options options;
  options.schedule = qr::Schedule{algorithm, 1, common::kOnGpu ? 96 : 1, 0};
  for (std::size_t rank = 0; rank < 3; ++rank) {
    call(group[rank], reinterpret_cast<const qr::Half*>(buffers[2 * rank].data()),
         reinterpret_cast<qr::Half*>(buffers[2 * rank + 1].data()), streams[rank].get(), options);
  }
  qr::arch::synchronize_device();
  group[1].check();
  return buffers[3].read(streams[1].get());
}

constexpr std::array kAlgorithms{qr::Algorithm::kTwoShot, qr::Algorithm::kPipelined};

}  // namespace

TEST_CASE("all 65,536 patterns arrive, -0 and subnormals and NaNs among them") {
  Bits all(1U << 16U);
  std::iota(all.begin(), all.end(), 0);
  const Bits ones(all.size(), 0xffff);
  const Bits minus_zeros(all.size(), 0x8000);

  for (const auto algorithm : kAlgorithms) {
    Bits joined = all;
    joined.insert(joined.end(), minus_zeros.begin(), minus_zeros.end());
    joined.insert(joined.end(), ones.begin(), ones.end());
    CHECK(joined == run({all, minus_zeros, ones}, joined.size(), algorithm,
                        [&](auto& rank, auto in, auto out, auto... rest) {
                          rank.template all_gather<qr::Fp>(in, out, all.size(), rest...);
                        }));

    const Bits sums = run({minus_zeros, minus_zeros, all}, all.size(), algorithm,
                          [&](auto& rank, auto in, auto out, auto... rest) {
                            rank.template all_reduce<qr::Fp>(in, out, all.size(), rest...);
                          });
    const auto is_nan = [](qr::u16 bits) { return (bits & 0x7fffU) > 0x7c00; };
    CHECK(std::equal(all.begin(), all.end(), sums.begin(),
                     [&](auto a, auto b) { return a == b || (is_nan(a) && is_nan(b)); }));
  }
}

TEST_CASE("FP adds in rank order") {
  // In fp32, 2^15 + 2^-24 loses the small term, which any other order would keep.
  for (const auto algorithm : kAlgorithms) {
    const Bits sums = run({Bits(999, 0x7800), Bits(999, 0x0001), Bits(999, 0xf800)}, 999, algorithm,
                          [](auto& rank, auto in, auto out, auto... rest) {
                            rank.template all_reduce<qr::Fp>(in, out, 999, rest...);
                          });
    CHECK(sums == Bits(999, 0));
  }
}
