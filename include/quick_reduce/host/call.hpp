// The description of a call, and the checks that come before anything is launched.
#pragma once

#include <quick_reduce/arch/runtime.hpp>
#include <quick_reduce/block/partition.hpp>
#include <quick_reduce/device/schedule.hpp>
#include <quick_reduce/peer/channel.hpp>

#include <optional>

QR_BEGIN_NAMESPACE

/// All ranks must pass the same options.
struct Options {
  /// Use the level's own codec even where sending exactly would be as fast.
  bool pin_codec = false;
  /// With a Level: use CastBf16ToFp16. With a codec, the cast policy is a template argument instead.
  bool cast = false;
  /// Use at most this many blocks, to leave room for other kernels. 0 is no cap.
  int max_blocks = 0;
  /// If not 0, the tensor is rows of this length, and a row's result has the same bits in any batch.
  std::size_t row_length = 0;
  /// Overrides the planner, and pins the codec.
  std::optional<Schedule> schedule;
};

namespace detail {

struct Call {
  Operation operation;
  std::size_t count;
  const Options& options;

  [[nodiscard]] Partition partition(int world, Algorithm algorithm) const {
    if (algorithm == Algorithm::kOneShot) return Partition::one_shot(static_cast<i64>(count));
    return {operation, static_cast<i64>(count), world, static_cast<i64>(options.row_length)};
  }
};

inline void check_call(const Call& call) {
  const std::size_t row = call.options.row_length;
  require(call.count < u64{1} << 48U, "count must be below 2^48, not ", static_cast<i64>(call.count));
  require(call.options.max_blocks >= 0, "options.max_blocks must not be negative, but is ",
          call.options.max_blocks);
  if (row == 0) return;
  require(row < u64{1} << 38U && call.count % row == 0, "options.row_length ", static_cast<i64>(row),
          " does not divide count ", call.count);
  require(call.count / row * ceil_div<u64>(row, kWindow) < u64{1} << 28U, "count ", call.count,
          " is too large for options.row_length ", row, ": the limit is 2^28 windows of ", kWindow,
          " values");
}

inline void check_schedule(const Schedule& schedule, const Call& call, int world, int most_blocks,
                           int most_threads = Schedule::kMaxThreads) {
  require(schedule.algorithm <= Algorithm::kPipelined, "schedule.algorithm must be an Algorithm");
  require(schedule.algorithm != Algorithm::kOneShot ||
              (call.operation == Operation::kAllReduce && call.options.row_length == 0),
          "schedule.algorithm can be one-shot only for an all-reduce without options.row_length");
  const int least_threads = kThreadPerRank ? world : 1;
  require(schedule.threads >= least_threads && schedule.threads <= most_threads, "schedule.threads must be ",
          least_threads, " to ", most_threads, ", not ", schedule.threads);
  require(schedule.blocks >= 1 && schedule.blocks <= most_blocks, "schedule.blocks must be 1 to ",
          most_blocks, ", not ", schedule.blocks);
  require(schedule.tile >= 0, "schedule.tile must not be negative, but is ", schedule.tile);
}

/// A tensor argument. An empty one may point anywhere.
struct Tensor {
  const char* name;
  const void* start;
  std::size_t bytes;
  std::size_t element_bytes;

  template <class T>
  static Tensor of(const char* name, const T* start, std::size_t count) {
    return {name, start, count * sizeof(T), sizeof(T)};
  }

  [[nodiscard]] std::uintptr_t address() const { return reinterpret_cast<std::uintptr_t>(start); }

  [[nodiscard]] bool overlaps(const Tensor& other) const {
    return max(address(), other.address()) < min(address() + bytes, other.address() + other.bytes);
  }

  /// `locate` also asks the runtime where it is. That cannot tell for memory that a graph will allocate.
  void check(const View& view, bool locate) const {
    if (bytes == 0) return;
    require(start != nullptr, name, " is null");
    require(address() % element_bytes == 0, name, " is not aligned to its ", element_bytes, "-byte elements");
    require(!locate || arch::is_reachable(start, view.device), name,
            " is host memory that the GPU cannot reach");
  }
};

inline void check_tensors(const View& view, const Call& call, const void* input, const void* output,
                          std::size_t element_bytes, bool locate) {
  const std::size_t piece = call.count * element_bytes;
  const std::size_t whole = call.operation == Operation::kAllReduce ? piece : piece * view.world();
  const std::size_t own = call.operation == Operation::kAllReduce ? 0 : piece * view.rank;
  const bool gathers = call.operation == Operation::kAllGather;
  const Tensor in{"input", input, gathers ? piece : whole, element_bytes};
  const Tensor out{"output", output, gathers ? whole : piece, element_bytes};
  in.check(view, locate);
  out.check(view, locate);
  require((gathers ? in : out).address() == (gathers ? out : in).address() + own || !in.overlaps(out),
          "input and output overlap without being in place",
          call.operation == Operation::kAllReduce ? ""
                                                  : " (the smaller must be this rank's piece of the larger)");
}

}  // namespace detail

QR_END_NAMESPACE
