#include "reduce.hpp"

void reduce(qr::Communicator& communicator, qr::Bfloat16* tensor, std::size_t count, qr::Stream stream) {
  communicator.all_reduce<qr::Int<4>>(tensor, tensor, count, stream);
}
