// RCCL or NCCL, which share one interface, over several GPUs of this process. The build defines
// QR_VENDOR_LIBRARY and QR_VENDOR_LIBRARY_HEADER if it finds one.
#pragma once

#include QR_VENDOR_LIBRARY_HEADER

#include "../common/ranks.hpp"

namespace bench {

class VendorLibrary {
 public:
  /// On the first `world` devices.
  explicit VendorLibrary(int world) {
    std::vector<ncclComm_t> made(world);
    check(ncclCommInitAll(made.data(), world, nullptr));
    for (ncclComm_t communicator : made) communicators_.emplace_back(communicator);
  }

  /// Each rank needs its own host thread: the call may block until its peers have made theirs.
  template <class T>
  void run(qr::Operation operation, int rank, const T* input, T* output, std::size_t count,
           qr::Stream stream) const {
    const ncclDataType_t type =
        qr::kIsHalf<T> ? ncclFloat16 : (qr::kIsBfloat16<T> ? ncclBfloat16 : ncclFloat32);
    ncclComm_t communicator = communicators_[rank].get();
    if (operation == qr::Operation::kAllReduce) {
      check(ncclAllReduce(input, output, count, type, ncclSum, communicator, stream));
    } else if (operation == qr::Operation::kReduceScatter) {
      check(ncclReduceScatter(input, output, count, type, ncclSum, communicator, stream));
    } else {
      check(ncclAllGather(input, output, count, type, communicator, stream));
    }
  }

 private:
  static void check(ncclResult_t result) {
    if (result != ncclSuccess)
      throw std::runtime_error(std::string(QR_VENDOR_LIBRARY ": ") + ncclGetErrorString(result));
  }

  std::vector<qr::arch::Owned<ncclComm_t, ncclCommDestroy>> communicators_;
};

}  // namespace bench
