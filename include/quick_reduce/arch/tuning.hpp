// The figures from which the planner works. They are constants, so that every rank plans alike.
#pragma once

#include <quick_reduce/core/basics.hpp>

QR_BEGIN_NAMESPACE
namespace arch {

/// Each cost is given as the bytes that the bottleneck carries in the same time.
struct Tuning {
  int max_threads;       ///< In a block that the planner picks.
  int resident_threads;  ///< On a compute unit, of a kernel with 128 registers.
  bool link_per_peer;    ///< Or else one port, which carries all of a GPU's traffic.
  i64 trip_bytes;        ///< One more trip of self-validating words.
  i64 codec_bytes;       ///< Encoding and decoding a packet.
  i64 flags_bytes;       ///< The traffic on which the tags' overhead costs as much as two handshakes.
  i64 step_bytes;        ///< What a block exchanges between handshakes. Not a cost.
  i64 accurate_bytes;    ///< The accurate variant's arithmetic for one packet of an all-reduce, at full rate.
};

#if defined(QR_BACKEND_HIP)
// Derived, not measured. A link of an MI300X carries 46 kB a microsecond. A trip and a codec pass are taken
// as 1.5 us each, and two handshakes as 6 us, which tags that add 30% use up on 920 kB. The workspace is
// uncached, so large steps cost nothing. The accurate variant takes about 30 instructions a value, and a
// quarter of the GPU is taken to issue them half of the time.
inline constexpr Tuning kTuning{256, 1024, true, 69'000, 69'000, 920'000, 128 << 10, 9};
#elif defined(QR_BACKEND_CUDA)
// Measured on an H100. With larger steps the workspace falls out of L2.
inline constexpr Tuning kTuning{256, 512, false, 1'400'000, 1'050'000, 9'000'000, 40 << 10, 115};
#else
// A CPU thread does a block's work, and switching threads is dear: always take the fewest handshakes.
inline constexpr Tuning kTuning{1, 1, true, 0, 1, 0, 1 << 30, 1000};
#endif

}  // namespace arch
QR_END_NAMESPACE
