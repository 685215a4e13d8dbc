// The fused norm's kernels, for check.py to read.
#include <quick_reduce/host/level.hpp>
#include <quick_reduce/host/rms_norm_launch.hpp>

namespace qr = quick_reduce;
using qr::detail::NormLaunch;

template void qr::detail::launch_rms_norm<qr::Fp, qr::Half, qr::NoCast>(const NormLaunch<qr::Half>&);
template void qr::detail::launch_rms_norm<qr::Int<4>, qr::Bfloat16, qr::NoCast>(
    const NormLaunch<qr::Bfloat16>&);
