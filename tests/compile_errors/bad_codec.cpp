#include <quick_reduce/codec/contract.hpp>

struct WithoutDecode {
  static constexpr const char* kName = "BAD";
  static constexpr int kValues = 32;
  static constexpr int kBytes = 4;
  static constexpr float kError = 1;

  template <class U>
  static quick_reduce::Packet<kBytes> encode(const quick_reduce::Values<U, kValues>& values);
};

using Used = quick_reduce::CodecFor<WithoutDecode, float>;
