// What every call does on its way to a stream.
#pragma once

#include <quick_reduce/host/monitor.hpp>

QR_BEGIN_NAMESPACE
namespace detail {

/// Make it before checking any argument: a refused call takes its turn too. The view's device is current for
/// as long as it lives.
class NextCall {
 public:
  NextCall(const View& view, Stream stream)
      : view_(view), scope_(checked_device(view)), stream_(stream), turn_(view.log->take_turn(stream)) {}

  [[nodiscard]] bool is_captured() const { return turn_.ticket == 0; }

  /// For what ranks must agree on, but the kernel is not told.
  template <class Setting>
  void insist_on(Setting setting) {
    turn_.tag = hash(turn_.tag, setting);
  }

  /// `start(view)` must launch `blocks` blocks on the stream.
  template <class Start>
  void enqueue(int blocks, Start start) const {
    view_.log->enqueue(view_, turn_, blocks, stream_, start);
  }

 private:
  static int checked_device(const View& view) {
    check(view);
    return view.device;
  }

  const View& view_;
  DeviceScope scope_;
  Stream stream_;
  Turn turn_;
};

}  // namespace detail
QR_END_NAMESPACE
