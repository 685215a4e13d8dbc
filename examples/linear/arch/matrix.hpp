// Picks the Fragment for the processor that is being compiled for.
#pragma once

#include <quick_reduce/arch/backend.hpp>

#if defined(QR_BACKEND_CUDA)
#include "matrix_wmma.hpp"
#elif defined(QR_BACKEND_HIP) && defined(__GFX9__)
#include "matrix_mfma.hpp"
#else
#include "matrix_plain.hpp"
#endif
