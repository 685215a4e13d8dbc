// What a kernel needs from its back end: its place in the grid, barriers, a clock, and memory accesses that
// reach other GPUs. host/device.hpp is the specification.
#pragma once

#include <quick_reduce/arch/backend.hpp>

#if defined(QR_BACKEND_HIP)
#include <quick_reduce/arch/hip/device.hpp>
#elif defined(QR_BACKEND_CUDA)
#include <quick_reduce/arch/cuda/device.hpp>
#else
#include <quick_reduce/arch/host/device.hpp>
#endif
