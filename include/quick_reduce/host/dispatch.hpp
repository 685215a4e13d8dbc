// From a call to a kernel launch.
#pragma once

#include <quick_reduce/host/device_scope.hpp>
#include <quick_reduce/host/kernel_choice.hpp>
#include <quick_reduce/host/level.hpp>
#include <quick_reduce/host/monitor.hpp>
#include <quick_reduce/host/planner.hpp>

QR_BEGIN_NAMESPACE

/// What a call with a Level will do.
struct Plan {
  Level level;  ///< The codec really used: the one asked for, or FP.
  Schedule schedule;
  std::size_t bytes_sent;  ///< By each rank, to all its peers together.
};

namespace detail {

/// `level`, or FP where quantizing would save less time than it takes.
template <class T>
Level level_used(const View& view, const Call& call, Level level) {
  const Options& options = call.options;
  const i64 load =
      with_codec(level, [&](auto codec) { return Planner<decltype(codec), T>(view, call).load(); });
  const bool pinned = options.pin_codec || options.schedule || options.row_length > 0;
  // A sum decodes a packet of every rank, and four of those take as long as the rest.
  const i64 codec_bytes = arch::kTuning.codec_bytes * (4 + view.world()) / 4;
  return !pinned && Planner<Fp, T>(view, call).load() - load < codec_bytes ? Level::kFp : level;
}

/// One call on its way to the stream.
template <class T>
class Dispatch {
 public:
  static_assert(kIsTensorType<T>, "quick_reduce: tensors hold Half, Bfloat16 or float");

  Dispatch(const View& view, const Call& call, const T* input, T* output, Stream stream)
      : view_(view),
        scope_(checked_device(view)),
        call_(call),
        input_(input),
        output_(output),
        stream_(stream),
        turn_(view.log->take_turn(stream)) {}

  template <class Codec, class Cast>
  void with_codec() const {
    require(!call_.options.cast,
            "options.cast goes with a Level: with a codec, pass CastBf16ToFp16 after it");
    enqueue<Codec, Cast>();
  }

  void with_level(Level level) {
    const Level used = level_used<T>(view_, call_, level);
    if (used != level) turn_.tag = hash(turn_.tag, level);  // Ranks must agree on it at every size.
    detail::with_codec(used, [&](auto codec) {
      using Codec = decltype(codec);
      call_.options.cast ? enqueue<Codec, CastBf16ToFp16>() : enqueue<Codec, NoCast>();
    });
  }

 private:
  static int checked_device(const View& view) {
    check(view);
    return view.device;
  }

  template <class Codec, class Cast>
  void enqueue() const {
    const Schedule schedule = Planner<Codec, T>(view_, call_).schedule();
    check_tensors(view_, call_, input_, output_, sizeof(T), turn_.ticket != 0);
    using Effective = std::conditional_t<std::is_same_v<Codec, Fp>, NoCast, CastFor<T, Cast>>;
    view_.log->enqueue(view_, turn_, schedule.blocks, stream_, [&](const View& view) {
      launch_collective<Codec, T, Effective>(Launch<T>{
          view, call_.partition(view.world(), schedule.algorithm), schedule, input_, output_, stream_});
    });
  }

  const View& view_;
  DeviceScope scope_;
  Call call_;
  const T* input_;
  T* output_;
  Stream stream_;
  Turn turn_;
};

}  // namespace detail

QR_END_NAMESPACE
