// Launching a kernel of one's own that uses the block-level collectives.
#pragma once

#include <quick_reduce/host/device_scope.hpp>
#include <quick_reduce/host/monitor.hpp>
#include <quick_reduce/host/planner.hpp>

QR_BEGIN_NAMESPACE

/// The largest grid of `kernel` that cannot deadlock: blocks that are not resident make no progress, and
/// other groups need room too. It is the same on ranks with the same kind of GPU.
///
/// It also loads the kernel, which can wait for running ones: call it on every rank before the first launch.
template <class... Parameters>
int max_blocks(const View& view, void (*kernel)(Parameters...), Dim3 block, std::size_t shared_bytes = 0) {
  check(view);
  const DeviceScope scope(view.device);
  const auto* function = reinterpret_cast<const void*>(kernel);
  const auto threads = static_cast<int>(block.x * block.y * block.z);
  arch::load_kernel(function);
  const int resident = arch::resident_blocks(function, threads, shared_bytes);
  detail::require(resident > 0, "block of ", threads, " threads is too large for this kernel");
  return detail::safe_blocks(view, resident * detail::round_up(threads, arch::kWaveSize), threads);
}

/// Makes a kernel of one's own the rank's next call. `start(view)` must launch it on `stream`, with `blocks`
/// blocks that each make a Channel from that copy of the view. Like a ready kernel, it is then refused after
/// a failure, ordered after the previous call on whatever stream, and never summed with another call of a
/// peer.
template <class Start>
void enqueue(const View& view, int blocks, Stream stream, Start start) {
  check(view);
  const DeviceScope scope(view.device);
  const detail::Turn turn = view.log->take_turn(stream);
  detail::require(blocks >= 1 && blocks <= view.layout.channels, "grid must have 1 to ", view.layout.channels,
                  " blocks (see max_blocks), not ", blocks);
  view.log->enqueue(view, turn, blocks, stream, start);
}

/// enqueue() of `kernel<<<grid, block, 0, stream>>>(view, arguments...)`, spelled so that it also runs on the
/// host.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(View, Parameters...), Dim3 grid, Dim3 block, Stream stream, const View& view,
            const Arguments&... arguments) {
  enqueue(view, static_cast<int>(grid.x * grid.y * grid.z), stream,
          [&](const View& call) { arch::launch(kernel, grid, block, stream, false, call, arguments...); });
}

QR_END_NAMESPACE
