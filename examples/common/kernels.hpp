// The library's ready kernels take most of a build's time. The examples and tests therefore compile them
// once, in kernels_*.cpp, and only declare them elsewhere.
#pragma once

#include <quick_reduce/quick_reduce.hpp>

namespace qr = quick_reduce;

#define QR_KERNELS_OF(prefix, Codec, T, Cast) \
  prefix void qr::detail::launch_collective<Codec, T, Cast>(const qr::detail::Launch<T>&);

#define QR_INT_KERNELS_OF(prefix, T, Cast)   \
  QR_KERNELS_OF(prefix, qr::Int<8>, T, Cast) \
  QR_KERNELS_OF(prefix, qr::Int<6>, T, Cast) \
  QR_KERNELS_OF(prefix, qr::Int<4>, T, Cast)

#define QR_ALL_KERNELS_OF(prefix, T)           \
  QR_KERNELS_OF(prefix, qr::Fp, T, qr::NoCast) \
  QR_INT_KERNELS_OF(prefix, T, qr::NoCast)

QR_ALL_KERNELS_OF(extern template, qr::Half)
QR_ALL_KERNELS_OF(extern template, qr::Bfloat16)
QR_ALL_KERNELS_OF(extern template, float)
QR_INT_KERNELS_OF(extern template, qr::Bfloat16, qr::CastBf16ToFp16)
