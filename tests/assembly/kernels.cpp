// The ready kernels for bf16, for check.py to read.
#include <quick_reduce/host/kernel_choice.hpp>
#include <quick_reduce/host/level.hpp>

namespace qr = quick_reduce;
using T = qr::Bfloat16;

template void qr::detail::launch_collective<qr::Fp, T, qr::NoCast>(const qr::detail::Launch<T>&);
template void qr::detail::launch_collective<qr::Int<8>, T, qr::NoCast>(const qr::detail::Launch<T>&);
template void qr::detail::launch_collective<qr::Int<6>, T, qr::NoCast>(const qr::detail::Launch<T>&);
template void qr::detail::launch_collective<qr::Int<4>, T, qr::NoCast>(const qr::detail::Launch<T>&);
template void qr::detail::launch_collective<qr::Int<8>, T, qr::CastBf16ToFp16>(const qr::detail::Launch<T>&);
template void qr::detail::launch_collective<qr::AccurateInt<8>, T, qr::NoCast>(const qr::detail::Launch<T>&);
template void qr::detail::launch_collective<qr::AccurateInt<6>, T, qr::NoCast>(const qr::detail::Launch<T>&);
template void qr::detail::launch_collective<qr::AccurateInt<4>, T, qr::NoCast>(const qr::detail::Launch<T>&);
template void qr::detail::launch_collective<qr::Fp8, T, qr::NoCast>(const qr::detail::Launch<T>&);
template void qr::detail::launch_collective<qr::Fp4, T, qr::NoCast>(const qr::detail::Launch<T>&);
