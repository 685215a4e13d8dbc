#pragma once

#include <quick_reduce/quick_reduce.hpp>

namespace qr = quick_reduce;

void reduce(qr::Communicator& communicator, qr::Bfloat16* tensor, std::size_t count, qr::Stream stream);
