#include "kernels.hpp"

QR_INT_KERNELS_OF(template, qr::Bfloat16, qr::CastBf16ToFp16)
