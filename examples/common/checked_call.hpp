// A collective that is filled, run and verified on its stream, so that long sequences need no synchronizing.
//
// Its data differs by rank, index and call, yet every codec carries it without loss: each value is a small
// integer of the rank's times a common one from -8 to 7, and every fourth of those is -8. So results must be
// exact. INT3 and FP4, with their few steps, get even ones from -4 to 4 otherwise, and FP4's peak is -6.
#pragma once

#include "elementwise.hpp"
#include "ranks.hpp"

namespace common {

struct Call {
  qr::Operation operation = qr::Operation::kAllReduce;
  std::size_t count = 0;
  qr::Level level = qr::Level::kFp;
  qr::Options options;     ///< A row_length must be a multiple of 4.
  std::size_t offset = 0;  ///< Of both tensors, in elements.
  bool in_place = false;
};

/// On the device. Counting calls there gives each replay of a graph new data.
struct Tally {
  qr::u64 calls;
  qr::u32 wrong;
};

struct Pattern {
  Tally* tally;
  qr::Operation operation;
  qr::i64 count;
  int rank;
  int world;
  qr::Level level;

  [[nodiscard]] QR_DEVICE float of(int source, qr::i64 piece, qr::i64 i) const {
    const auto fine = static_cast<int>(qr::detail::hash(tally->calls, piece, i, 0) >> 60U) - 8;
    const int common = level == qr::Level::kInt3 || level == qr::Level::kFp4 ? fine % 3 * 2 : fine;
    const int peak = level == qr::Level::kFp4 ? -6 : -8;
    const auto own = static_cast<int>(qr::detail::hash(tally->calls, source, 0) >> 32U & 0xffffU) % 3 + 1;
    return static_cast<float>((i % 4 == 0 ? peak : common) * own);
  }

  [[nodiscard]] QR_DEVICE float input(qr::i64 i) const {
    return of(rank, operation == qr::Operation::kAllGather ? rank : i / count, i % count);
  }

  [[nodiscard]] QR_DEVICE float output(qr::i64 i) const {
    if (operation == qr::Operation::kAllGather) return of(static_cast<int>(i / count), i / count, i % count);
    float sum = 0;
    for (int source = 0; source < world; ++source)
      sum += of(source, operation == qr::Operation::kAllReduce ? 0 : rank, i);
    return sum;
  }
};

template <class T>
struct FillPattern {
  Pattern pattern;
  T* input;

  QR_DEVICE void operator()(qr::i64 i, int /*thread*/) const {
    input[i] = qr::from_float<T>(pattern.input(i));
  }
};

template <class T>
struct VerifyPattern {
  Pattern pattern;
  const T* output;

  QR_DEVICE void operator()(qr::i64 i, int /*thread*/) const {
    if (qr::to_float(output[i]) != pattern.output(i)) qr::arch::store_relaxed(&pattern.tally->wrong, 1U);
  }
};

struct CountCall {
  Tally* tally;

  QR_DEVICE void operator()(qr::i64 /*index*/, int /*thread*/) const { ++tally->calls; }
};

/// One rank's tensors, on the current device.
class Checker {
 public:
  /// For tensors of up to `bytes`, offset included.
  Checker(std::size_t bytes, qr::Stream stream) : input_(bytes), output_(bytes), tally_({Tally{}}, stream) {}

  template <class T>
  void enqueue(qr::Communicator& communicator, const Call& call, qr::Stream stream) const {
    const qr::DeviceScope scope(communicator.device());
    const std::size_t whole = call.count * communicator.world();
    const std::size_t own = call.in_place ? call.count * communicator.rank() : 0;
    const bool gathers = call.operation == qr::Operation::kAllGather;
    const bool scatters = call.operation == qr::Operation::kReduceScatter;
    T* input = reinterpret_cast<T*>(input_.data()) + call.offset + (gathers ? own : 0);
    T* output =
        reinterpret_cast<T*>((call.in_place ? input_ : output_).data()) + call.offset + (scatters ? own : 0);

    const Pattern pattern{tally_.data(),       call.operation,       static_cast<qr::i64>(call.count),
                          communicator.rank(), communicator.world(), call.level};
    for_each_index(scatters ? whole : call.count, stream, FillPattern<T>{pattern, input});
    run(communicator, call.operation, input, output, call.count, call.level, stream, call.options);
    for_each_index(gathers ? whole : call.count, stream, VerifyPattern<T>{pattern, output});
    for_each_index(1, stream, CountCall{tally_.data()});
  }

  /// Synchronizes the stream.
  [[nodiscard]] Tally tally(qr::Stream stream) const { return tally_.read(stream)[0]; }

 private:
  Buffer<std::byte> input_;
  Buffer<std::byte> output_;
  Buffer<Tally> tally_;
};

inline std::vector<Checker> make_checkers(const Ranks& ranks, std::size_t bytes) {
  std::vector<Checker> checkers;
  ranks.for_each([&](int rank) { checkers.emplace_back(bytes, ranks.stream(rank)); });
  return checkers;
}

}  // namespace common
