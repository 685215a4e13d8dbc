// fp16 and bf16 conversions, against their definition and between host and device.
#include "support/testing.hpp"

namespace {

using qr::detail::bit_cast;

template <class T>
double value_by_definition(qr::u32 bits) {
  const int fraction_bits = qr::kIsHalf<T> ? 10 : 7;
  const int bias = qr::kIsHalf<T> ? 15 : 127;
  const auto exponent = static_cast<int>((bits & 0x7fffU) >> fraction_bits);
  const double fraction = std::ldexp(bits & ((1U << fraction_bits) - 1), -fraction_bits);
  return (bits >= 0x8000U ? -1 : 1) *
         std::ldexp(exponent == 0 ? fraction : 1 + fraction, std::max(exponent, 1) - bias);
}

template <class T>
constexpr qr::u32 kInfinity = qr::kIsHalf<T> ? 0x7c00 : 0x7f80;

template <class T>
struct Narrow {
  const float* from;
  T* to;
  float* back;

  QR_DEVICE void operator()(qr::i64 i, int /*thread*/) const {
    to[i] = qr::from_float<T>(from[i]);
    back[i] = qr::to_float(to[i]);
  }
};

}  // namespace

TEST_CASE_TEMPLATE("every value converts exactly, and every tie rounds to even", T, qr::Half, qr::Bfloat16) {
  std::vector<float> inputs;
  std::vector<qr::u32> expected;
  for (const qr::u32 sign : {0U, 0x8000U}) {
    for (qr::u32 bits = sign; bits < sign + kInfinity<T>; ++bits) {
      const auto value = static_cast<float>(value_by_definition<T>(bits));
      const auto tie =
          static_cast<float>((value_by_definition<T>(bits) + value_by_definition<T>(bits + 1)) / 2);
      inputs.insert(inputs.end(), {value, std::nextafter(tie, 0.0F), tie, std::nextafter(tie, tie * 2)});
      expected.insert(expected.end(), {bits, bits, bits + bits % 2, bits + 1});
    }
  }
  const std::size_t numbers = inputs.size();
  for (const qr::u32 nan : {0x7f800001U, 0x7fc00000U, 0x7fffffffU, 0xff800001U, 0xffffffffU})
    inputs.push_back(bit_cast<float>(nan));

  const auto stream = qr::arch::make_stream();
  const common::Buffer<float> from(inputs, stream.get());
  const common::Buffer<T> to(inputs.size());
  const common::Buffer<float> back(inputs.size());
  common::for_each_index(inputs.size(), stream.get(), Narrow<T>{from.data(), to.data(), back.data()});
  const auto narrowed = to.read(stream.get());
  const auto widened = back.read(stream.get());

  std::size_t wrong = 0;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const T on_host = qr::from_float<T>(inputs[i]);
    if (i >= numbers) {
      wrong += std::isnan(widened[i]) && std::isnan(qr::to_float(on_host)) ? 0 : 1;
      continue;
    }
    const double value =
        (expected[i] & 0x7fffU) == kInfinity<T> ? inputs[i] * INFINITY : value_by_definition<T>(expected[i]);
    wrong +=
        bit_cast<qr::u16>(on_host) == expected[i] && bit_cast<qr::u16>(narrowed[i]) == expected[i] ? 0 : 1;
    wrong += qr::to_float(on_host) == value && widened[i] == value ? 0 : 1;
  }
  CHECK(wrong == 0);
}
