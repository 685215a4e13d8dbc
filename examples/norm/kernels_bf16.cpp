#include "kernels.hpp"

QR_NORM_OF(template, qr::Bfloat16)
