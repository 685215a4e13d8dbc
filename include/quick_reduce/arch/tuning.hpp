// The figures from which the planner works. They are constants, so that every rank plans alike.
#pragma once

#include <quick_reduce/core/basics.hpp>

QR_BEGIN_NAMESPACE
namespace arch {

struct Tuning {
  int wave_size;         ///< Blocks are multiples of this.
  int max_threads;       ///< In a block that the planner picks.
  int resident_threads;  ///< On a compute unit, of a kernel with 128 registers.
  i64 one_shot_bytes;
  i64 exact_bytes;
  i64 low_latency_bytes;
};

#if defined(QR_BACKEND_HIP)
inline constexpr Tuning kTuning{64, 256, 1024, 256 << 10, 256 << 10, 1 << 20};
#elif defined(QR_BACKEND_CUDA)
inline constexpr Tuning kTuning{32, 256, 512, 256 << 10, 256 << 10, 1 << 20};
#else
inline constexpr Tuning kTuning{1, 1, 1, 0, 0, 0};
#endif

}  // namespace arch
QR_END_NAMESPACE
