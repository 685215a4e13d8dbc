// All-reduce, residual add and RMSNorm as one ready kernel. The rules of collectives.hpp apply.
#pragma once

#include <quick_reduce/device/rms_norm_kernels.hpp>
#include <quick_reduce/host/dispatch.hpp>
#include <quick_reduce/host/next_call.hpp>
#include <quick_reduce/host/rms_norm_planner.hpp>

QR_BEGIN_NAMESPACE
namespace detail {

template <class T>
void check_norm(const View& view, const RmsNorm<T>& norm, const Options& options, bool locate) {
  require(norm.hidden >= 1 && norm.hidden <= RmsNorm<T>::kMaxHidden, "norm.hidden must be 1 to ",
          RmsNorm<T>::kMaxHidden, ", not ", static_cast<i64>(norm.hidden));
  require(norm.tokens < 1U << 30U, "norm.tokens must be below 2^30, not ", static_cast<i64>(norm.tokens));
  require(bit_cast<u32>(norm.epsilon) < kInfinityBits,
          "norm.epsilon must be finite and not negative, but is ", norm.epsilon);
  require(norm.fp8_format <= Fp8Format::kE4m3Fnuz, "norm.fp8_format must be an Fp8Format");
  require(options.row_length == 0 || options.row_length == norm.hidden,
          "options.row_length must be 0 or norm.hidden, not ", options.row_length);
  require(!options.cast, "options.cast does not go with the fused norm: pass CastBf16ToFp16 after a codec");
  if (norm.tokens == 0) return;
  require(norm.output != nullptr || norm.fp8_output != nullptr,
          "norm.output and norm.fp8_output are both null");

  const std::size_t count = norm.tokens * norm.hidden;
  const bool fp8 = norm.fp8_output != nullptr;
  const std::array tensors{Tensor::of("norm.input", norm.input, count),
                           Tensor::of("norm.residual", norm.residual, count),
                           Tensor::of("norm.weight", norm.weight, norm.hidden),
                           Tensor::of("norm.new_residual", norm.new_residual, count),
                           Tensor::of("norm.output", norm.output, norm.output != nullptr ? count : 0),
                           Tensor::of("norm.fp8_output", norm.fp8_output, fp8 ? count : 0),
                           Tensor::of("norm.fp8_scales", norm.fp8_scales, fp8 ? norm.tokens : 0)};
  for (const Tensor& tensor : tensors) tensor.check(view, locate);
  for (std::size_t written = 3; written < tensors.size(); ++written) {
    for (std::size_t other = 0; other < written; ++other) {
      const bool in_place = written <= 4 && other <= 1 && tensors[written].start == tensors[other].start;
      require(in_place || !tensors[written].overlaps(tensors[other]), tensors[written].name, " overlaps ",
              tensors[other].name);
    }
  }
}

template <class T>
struct NormLaunch {
  const View& view;
  const RmsNorm<T>& norm;
  Partition partition;
  NormPlan plan;
  Stream stream;
};

/// The only function that instantiates the norm's kernels, like launch_collective().
template <class Codec, class T, class Cast>
void launch_rms_norm(const NormLaunch<T>& launch) {
  using Wire = CodecFor<Codec, T, Cast>;
  const auto& [view, norm, partition, plan, stream] = launch;
  const int threads = plan.rows.threads();
  const u64 call = hash(partition.hash(), norm.hidden, threads, plan.rows.team);

  if (plan.algorithm == Algorithm::kPipelined) {
    Route route = make_route<Wire, T>(call, partition, plan.blocks, plan.depth, 1);
    route.packets = i64{ceil_div(plan.rows.groups(), view.world())} * plan.rows.parts;
    return Kernel<pipelined_norm_kernel<Wire, T>, true>::launch(plan.blocks, threads, stream, view, norm,
                                                                plan.rows, route);
  }
  const Deal deal =
      make_deal<Wire, T>(view.layout, call, Operation::kAllReduce, plan.algorithm == Algorithm::kOneShot,
                         partition.is_batch_invariant(), plan.blocks, threads);
  if constexpr (kIsLossless<Wire>) {
    if (view.world() <= 2) {
      return Kernel<low_latency_norm_kernel<Wire, T, 2>, true>::launch(plan.blocks, threads, stream, view,
                                                                       norm, plan.rows, deal);
    }
  }
  Kernel<low_latency_norm_kernel<Wire, T, kMaxRanks>, true>::launch(plan.blocks, threads, stream, view, norm,
                                                                    plan.rows, deal);
}

template <class Codec, class Cast, class T>
void enqueue_rms_norm(const NextCall& next, const View& view, const RmsNorm<T>& norm, const Call& call,
                      Stream stream) {
  const NormPlan plan =
      NormPlanner<Codec, T>(view, call, static_cast<int>(norm.tokens), static_cast<int>(norm.hidden)).plan();
  next.enqueue(plan.blocks, [&](const View& turn) {
    launch_rms_norm<Codec, T, Cast>({turn, norm, call.partition(view.world(), plan.algorithm), plan, stream});
  });
}

}  // namespace detail

/// See RmsNorm. `tokens` and `hidden` must be the same on all ranks, and then equal residuals and weights
/// give all of them the same bits.
template <class Codec, class Cast = NoCast, class T>
void all_reduce_rms_norm(const View& view, const RmsNorm<T>& norm, Stream stream,
                         const Options& options = {}) {
  const detail::NextCall next(view, stream);
  detail::check_norm(view, norm, options, !next.is_captured());
  detail::enqueue_rms_norm<Codec, CastFor<T, Cast>>(
      next, view, norm, {Operation::kAllReduce, norm.tokens * norm.hidden, options}, stream);
}

template <class T>
void all_reduce_rms_norm(const View& view, const RmsNorm<T>& norm, Level level, Stream stream,
                         const Options& options = {}) {
  detail::NextCall next(view, stream);
  detail::check_norm(view, norm, options, !next.is_captured());
  const detail::Call call{Operation::kAllReduce, norm.tokens * norm.hidden, options};
  const Level used = detail::level_used<T>(view, call, level);
  if (used != level) next.insist_on(level);
  detail::with_codec(used, [&](auto codec) {
    detail::enqueue_rms_norm<decltype(codec), NoCast>(next, view, norm, call, stream);
  });
}

QR_END_NAMESPACE
