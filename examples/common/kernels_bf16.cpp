#include "kernels.hpp"

QR_ALL_KERNELS_OF(template, qr::Bfloat16)
