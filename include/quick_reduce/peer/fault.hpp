// A failure on the device, in one word so that it can be told to peers and to the host with one store.
#pragma once

#include <quick_reduce/core/error.hpp>

QR_BEGIN_NAMESPACE

class Fault {
 public:
  Fault() = default;
  QR_HOST_DEVICE explicit constexpr Fault(u32 word) : word_(word) {}
  QR_HOST_DEVICE constexpr Fault(ErrorCode code, int culprit, int reporter)
      : word_(static_cast<u32>(code) | static_cast<u32>(culprit) << 8U | static_cast<u32>(reporter) << 16U) {}

  QR_HOST_DEVICE explicit constexpr operator bool() const { return word_ != 0; }

  [[nodiscard]] QR_HOST_DEVICE constexpr u32 word() const { return word_; }
  [[nodiscard]] QR_HOST_DEVICE constexpr ErrorCode code() const {
    return static_cast<ErrorCode>(word_ & 0xffU);
  }
  /// The rank that was missing, disagreed, aborted or misused its workspace.
  [[nodiscard]] QR_HOST_DEVICE constexpr int culprit() const { return static_cast<u8>(word_ >> 8U); }
  /// The rank that noticed.
  [[nodiscard]] QR_HOST_DEVICE constexpr int reporter() const { return static_cast<u8>(word_ >> 16U); }

  [[nodiscard]] Error to_error() const { return {code(), describe(), culprit()}; }

 private:
  [[nodiscard]] std::string describe() const {
    using detail::concat;
    switch (code()) {
      case ErrorCode::kTimeout:
        return concat("rank ", reporter(), " timed out waiting for rank ", culprit());
      case ErrorCode::kMismatch:
        return concat(
            "ranks ", reporter(), " and ", culprit(),
            " made different calls: operation, count, dtype, codec, options and launch shape must agree, "
            "and so must the number of earlier calls, refused and captured ones included");
      case ErrorCode::kAborted:
        return concat("rank ", culprit(), " aborted, or was closed during a call");
      case ErrorCode::kOverlap:
        return concat("two kernels used rank ", culprit(), "'s workspace at once: order them with an event");
      case ErrorCode::kCapacity:
        return concat(
            "a kernel of rank ", culprit(),
            " has more blocks than the workspace has channels (see max_blocks), "
            "fewer threads than there are ranks, or a Partition that does not fit the group or its rows");
      default:
        return concat("rank ", culprit(),
                      " got a wrong sum in the self-test: its peers' memory is not coherent");
    }
  }

  u32 word_ = 0;
};

QR_END_NAMESPACE
