// The codecs as pure functions: seeded properties on the host, and the same bits on the device.
#include "support/testing.hpp"

namespace {

template <int Bits, class Tensor, class Cast = qr::NoCast>
struct Case {
  using T = Tensor;
  using Codec = qr::CodecFor<qr::Int<Bits>, T, Cast>;
  using Block = qr::Values<T, 32>;
  using Packet = qr::Packet<Codec::kBytes>;
  static constexpr int kBits = Bits;

  static qr::Values<float, 32> round_trip(const Block& block) { return Codec::decode(Codec::encode(block)); }

  /// Over the type's whole range, subnormals too: dense, sparse, one-sided, and with both extremes.
  static std::vector<Block> random_blocks(int count) {
    std::mt19937 random(Bits);
    std::uniform_real_distribution<float> uniform(-1, 1);
    std::uniform_real_distribution<float> exponents(qr::kIsHalf<T> ? -24 : -133, qr::kIsHalf<T> ? 17 : 129);
    std::vector<Block> blocks;
    blocks.reserve(count);
    for (int n = 0; n < count; ++n) {
      const float size = std::min(std::exp2(exponents(random)), qr::kLargest<T>);
      blocks.push_back(Block::from([&](int i) {
        const float value = uniform(random);
        const std::array kinds{value, i % 5 == 0 ? value : 0, std::abs(value),
                               std::clamp(2 * value, -1.0F, 1.0F)};
        return size * kinds.at(n % 4);
      }));
    }
    return blocks;
  }

  struct OnDevice {
    const Block* blocks;
    Packet* packets;
    qr::Values<float, 32>* decoded;

    QR_DEVICE void operator()(qr::i64 i, int /*thread*/) const {
      packets[i] = Codec::encode(blocks[i]);
      decoded[i] = Codec::decode(packets[i]);
    }
  };
};

using Cast = qr::CastBf16ToFp16;

}  // namespace

#define INT_CASES                                                                                            \
  Case<8, qr::Half>, Case<6, qr::Half>, Case<4, qr::Half>, Case<8, qr::Bfloat16>, Case<4, qr::Bfloat16>,     \
      Case<8, qr::Bfloat16, Cast>, Case<6, qr::Bfloat16, Cast>, Case<4, qr::Bfloat16, Cast>, Case<8, float>, \
      Case<5, float>, Case<3, float>

TEST_CASE_TEMPLATE("an Int codec keeps its error bound and stays in range, at any magnitude", C, INT_CASES) {
  CHECK(C::Codec::kBytes * 8 == 32 * C::kBits + 16);
  double worst = 0;
  for (const auto& block : C::random_blocks(20'000)) {
    const auto decoded = C::round_trip(block);
    double magnitude = 0;
    for (int i = 0; i < 32; ++i) magnitude = std::max<double>(magnitude, std::abs(block[i]));
    for (int i = 0; i < 32; ++i) {
      const double excess = std::abs(static_cast<double>(decoded[i]) - block[i]) - 0x1p-133;
      if (excess > 0) worst = std::max(worst, excess / magnitude);
      if (!(std::abs(decoded[i]) <= qr::kLargest<typename C::T>) || (block[i] == 0 && decoded[i] != 0))
        worst = INFINITY;
    }
  }
  CHECK(worst <= C::Codec::kError);
  CHECK(worst >= 0.66 * C::Codec::kError);  // The bound is not slack.
}

TEST_CASE_TEMPLATE("every code survives in every position", C, INT_CASES) {
  constexpr int kHalfRange = 1 << (C::kBits - 1);
  int wrong = 0;
  for (int peak = 0; peak < 32; ++peak) {
    for (int code = 0; code < 2 * kHalfRange; ++code) {
      const auto block = C::Block::from([&](int i) {
        return static_cast<float>(i == peak ? -kHalfRange : (code + 7 * i) % (2 * kHalfRange) - kHalfRange);
      });
      const auto decoded = C::round_trip(block);
      for (int i = 0; i < 32; ++i) wrong += decoded[i] == block[i] ? 0 : 1;
    }
  }
  CHECK(wrong == 0);
}

TEST_CASE_TEMPLATE("zeros stay zeros, and a value that is not finite stays so", C, INT_CASES) {
  for (const qr::u32 word : C::round_trip(typename C::Block{}).words.items) CHECK(word == 0);
  for (const float special : {INFINITY, -INFINITY, NAN, -NAN}) {
    for (int at = 0; at < 32; ++at) {
      const auto block =
          C::Block::from([&](int i) { return i == at ? special : static_cast<float>(i - 16); });
      CHECK_FALSE(std::isfinite(C::round_trip(block)[at]));
    }
  }
}

TEST_CASE_TEMPLATE("the device gives the host's bits", C, INT_CASES) {
  const auto blocks = C::random_blocks(1000);
  const auto stream = qr::arch::make_stream();
  const common::Buffer<typename C::Block> inputs(blocks, stream.get());
  const common::Buffer<typename C::Packet> packets(blocks.size());
  const common::Buffer<qr::Values<float, 32>> decoded(blocks.size());
  common::for_each_index(blocks.size(), stream.get(),
                         typename C::OnDevice{inputs.data(), packets.data(), decoded.data()});

  std::vector<typename C::Packet> host_packets;
  std::vector<qr::Values<float, 32>> host_decoded;
  host_decoded.reserve(blocks.size());
  for (const auto& block : blocks)
    host_decoded.push_back(C::Codec::decode(host_packets.emplace_back(C::Codec::encode(block))));
  CHECK(common::same_bits(packets.read(stream.get()), host_packets));
  CHECK(common::same_bits(decoded.read(stream.get()), host_decoded));
}

TEST_CASE("the cast policy really rounds in fp16, and only for bf16") {
  using Plain = Case<8, qr::Bfloat16>;
  int different = 0;
  for (const auto& block : Plain::random_blocks(1000)) {
    const auto plain = Plain::round_trip(block);
    const auto cast = Case<8, qr::Bfloat16, Cast>::round_trip(block);
    for (int i = 0; i < 32; ++i) different += plain[i] == cast[i] ? 0 : 1;
  }
  // An fp16 reciprocal moves the values that lie within 2^-11 of a tie.
  CHECK(different > 0);
  CHECK(different < 32'000 / 20);
  static_assert(std::is_same_v<qr::CodecFor<qr::Int<4>, qr::Half, Cast>, qr::CodecFor<qr::Int<4>, qr::Half>>);
  static_assert(std::is_same_v<qr::CodecFor<qr::Fp, qr::Bfloat16, Cast>, qr::CodecFor<qr::Fp, qr::Bfloat16>>);
}
