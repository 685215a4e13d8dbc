// From a call to a kernel launch.
#pragma once

#include <quick_reduce/host/device_scope.hpp>
#include <quick_reduce/host/level.hpp>
#include <quick_reduce/host/monitor.hpp>
#include <quick_reduce/host/planner.hpp>

QR_BEGIN_NAMESPACE

/// What a call with a Level will do.
struct Plan {
  Level level;  ///< The codec really used: the one asked for, or FP.
  Schedule schedule;
};

namespace detail {

template <auto Function, class T>
void launch_job(const View& view, const Job<T>& job, const Schedule& schedule, Stream stream) {
  Kernel<Function, true>::launch(schedule.blocks, schedule.threads, stream, view, job);
}

template <class Codec, class T, int MaxWorld>
void launch_low_latency(const View& view, const Job<T>& job, const Schedule& schedule, Stream stream) {
  if constexpr (MaxWorld > 2 && kIsLossless<Codec>) {
    if (view.world() <= MaxWorld / 2) return launch_low_latency<Codec, T, MaxWorld / 2>(view, job, schedule, stream);
  }
  if (schedule.algorithm == Algorithm::kOneShot) {
    launch_job<low_latency_kernel<Codec, T, MaxWorld, true>>(view, job, schedule, stream);
  } else {
    launch_job<low_latency_kernel<Codec, T, MaxWorld, false>>(view, job, schedule, stream);
  }
}

/// The only function that instantiates collective kernels. A program that calls it from many files can
/// instantiate it in one and declare it `extern template` in the others.
template <class Codec, class T, class Cast>
void launch_collective(const View& view, const Job<T>& job, const Schedule& schedule, Stream stream) {
  if (schedule.algorithm == Algorithm::kPipelined) {
    launch_job<pipelined_kernel<CodecFor<Codec, T, Cast>, T>>(view, job, schedule, stream);
  } else {
    launch_low_latency<LowLatencyCodec<Codec, T, Cast>, T, kMaxRanks>(view, job, schedule, stream);
  }
}

template <class T>
Format format_of(Level level) {
  return with_codec(level, [](auto codec) { return Format::of<decltype(codec), T>(); });
}

template <class T>
Plan plan_level(const View& view, const Call& call, Level level) {
  check_call(call);
  const Options& options = call.options;
  const Format asked = format_of<T>(level);
  const bool pinned = options.pin_codec || options.schedule || options.row_length > 0;
  if (!pinned && exact_is_as_fast(view, call, Format::of<Fp, T>(), asked)) level = Level::kFp;
  return {level, plan_schedule(view, call, format_of<T>(level))};
}

/// One call on its way to the stream.
template <class T>
class Dispatch {
 public:
  static_assert(kIsTensorType<T>, "quick_reduce: tensors hold Half, Bfloat16 or float");

  Dispatch(const View& view, const Call& call, const T* input, T* output, Stream stream)
      : view_(checked(view)),
        scope_(view.device),
        call_(call),
        input_(input),
        output_(output),
        stream_(stream),
        turn_(view.log->take_turn(stream)) {}

  template <class Codec, class Cast>
  void with_codec() const {
    require(!call_.options.cast, "options.cast goes with a Level: with a codec, pass CastBf16ToFp16 after it");
    enqueue<Codec, Cast>(plan_schedule(view_, call_, Format::of<Codec, T>()));
  }

  void with_level(Level level) const {
    const Plan plan = plan_level<T>(view_, call_, level);
    detail::with_codec(plan.level, [&](auto codec) {
      using Codec = decltype(codec);
      call_.options.cast ? enqueue<Codec, CastBf16ToFp16>(plan.schedule) : enqueue<Codec, NoCast>(plan.schedule);
    });
  }

 private:
  static const View& checked(const View& view) {
    check(view);
    return view;
  }

  template <class Codec, class Cast>
  void enqueue(const Schedule& schedule) const {
    check_tensors(view_, call_, input_, output_, sizeof(T), turn_.ticket != 0);
    using Effective = std::conditional_t<std::is_same_v<Codec, Fp>, NoCast, CastFor<T, Cast>>;
    const Partition partition = call_.partition(view_.world(), schedule.algorithm);
    Route route = schedule.algorithm == Algorithm::kPipelined
                      ? pipelined_route<CodecFor<Codec, T, Effective>, T>(view_.layout, partition, schedule.blocks, schedule.threads, schedule.tile)
                      : low_latency_route<LowLatencyCodec<Codec, T, Effective>, T>(view_.layout, partition, schedule.blocks, schedule.threads, schedule.tile);
    route.description += turn_.tag;
    const Job<T> job{route, input_, output_, turn_.ticket};
    view_.log->enqueue(view_, turn_, schedule.blocks, stream_,
                       [&] { launch_collective<Codec, T, Effective>(view_, job, schedule, stream_); });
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
