#include "kernels.hpp"

QR_NORM_OF(template, float)
