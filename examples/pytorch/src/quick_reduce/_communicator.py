"""All the library's collectives, over a torch.distributed group."""

import math
import os
import warnings
import weakref
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.compiler import is_compiling

import quick_reduce._native as native

from . import _rank
from ._device import current_stream, lacks_kernels, resolve
from ._errors import Error, ErrorCode, refusal
from ._group import DTYPES, Group
from ._operators import ops
from ._rank import MAX_HIDDEN, METHODS, OPERATIONS, Rank, find, parse_level


class TuneReport(NamedTuple):
    """How many shapes were timed, and how many had a plan already."""

    measured: int
    reused: int


class Communicator:
    """One rank of `group`, on `device`. All its ranks make one together, and then the same calls in order.

    A call runs on the current stream, and can be captured or compiled. It takes contiguous tensors on
    `device`, and passes those that `supports` denies to torch.distributed. `level` is the most loss allowed,
    where a call names none of its own. No gradients flow.

    Ranks with the same `node` name count as one node, and by default those on one machine do. If `group`
    spans nodes and is only part of the job, `across` must group the ranks in this one's place on each node.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        device: int | str | torch.device | None = None,
        *,
        level: str = "FP",
        timeout: timedelta | float | None = None,
        workspace_bytes: int | None = None,
        node: str = "",
        across: dist.ProcessGroup | None = None,
    ) -> None:
        self.level: str = parse_level(level).name
        self.device = resolve(device)
        if timeout is not None and not isinstance(timeout, timedelta):
            timeout = timedelta(seconds=timeout)
        if workspace_bytes is not None and workspace_bytes < 0:
            raise refusal(f"workspace_bytes must be positive, not {workspace_bytes}")
        config = native.Config(workspace_bytes and int(workspace_bytes), timeout, node)
        members = Group(group, self.device)
        self.rank, self.world_size = members.rank, members.world
        members.prepare_for_capture()

        kernels = None
        reason = next(filter(None, members.gather(lacks_kernels(self.device))), None)
        try:
            kernels = None if reason else members.join(config, across)
        except Error as error:
            if error.code is not ErrorCode.SETUP:  # Only that is sure to reach every rank.
                raise
            reason = str(error)
        rank = Rank(kernels, self.world_size, self.device, members)
        self._handle, self._served = rank.handle, rank.served
        weakref.finalize(self, _rank.close, rank.handle)
        if reason:
            warnings.warn(f"Every call will go to torch.distributed: {reason}", RuntimeWarning, stacklevel=2)

    def supports(self, tensor: torch.Tensor, operation: str = "all_reduce") -> bool:
        """Whether our kernels would run the method of that name. Like tensors get one answer on all ranks."""
        if operation not in METHODS:
            raise refusal(f"operation must be one of {METHODS}, not {operation!r}")
        fits = True
        if operation == "all_reduce_rms_norm":
            fits = tensor.dim() > 0 and 0 < tensor.shape[-1] <= MAX_HIDDEN
        elif operation == "reduce_scatter":
            fits = tensor.dim() > 0 and tensor.shape[0] % self.world_size == 0
        takes = tensor.dtype in DTYPES and tensor.device == self.device and tensor.is_contiguous()
        return bool(operation in self._served and takes and fits)

    def all_reduce(
        self, inp: torch.Tensor, *, out: torch.Tensor | None = None, level: str | None = None
    ) -> torch.Tensor:
        """The sum of all ranks' `inp`. `out` may be `inp`."""
        if out is None:
            out = torch.empty_like(inp)
        return self._collective("all_reduce", inp, out, level)

    def reduce_scatter(
        self, inp: torch.Tensor, *, out: torch.Tensor | None = None, level: str | None = None
    ) -> torch.Tensor:
        """This rank's piece of the sum, along the first dimension. `out` may be that piece of `inp`."""
        if out is None:
            shape = list(inp.shape) or [0]
            shape[0] //= self.world_size
            out = inp.new_empty(shape)
        return self._collective("reduce_scatter", inp, out, level)

    def all_gather(
        self, inp: torch.Tensor, *, out: torch.Tensor | None = None, level: str | None = None
    ) -> torch.Tensor:
        """All ranks' `inp`, joined along the first dimension. `inp` may be this rank's piece of `out`."""
        if out is None:
            shape = list(inp.shape) or [1]
            shape[0] *= self.world_size
            out = inp.new_empty(shape)
        return self._collective("all_gather", inp, out, level)

    def all_reduce_rms_norm(
        self,
        inp: torch.Tensor,
        residual: torch.Tensor,
        weight: torch.Tensor,
        eps: float = 1e-6,
        *,
        out: torch.Tensor | None = None,
        new_residual: torch.Tensor | None = None,
        level: str | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns `out` and `new_residual`, each of which may be `inp` or `residual`.

        `new_residual` is the sum of all ranks' `inp` plus `residual`, and `out` the RMSNorm of its rows.
        """
        if out is None:
            out = torch.empty_like(inp)
        return out, self._rms_norm(inp, residual, weight, eps, new_residual, out, None, level)

    def all_reduce_rms_norm_fp8(
        self,
        inp: torch.Tensor,
        residual: torch.Tensor,
        weight: torch.Tensor,
        eps: float = 1e-6,
        *,
        dtype: torch.dtype = torch.float8_e4m3fn,
        new_residual: torch.Tensor | None = None,
        level: str | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Returns `out`, a scale for each row, and `new_residual`. The norm is `out` times the scales."""
        out = torch.empty_like(inp, dtype=dtype)
        scales = inp.new_empty((*inp.shape[:-1], 1), dtype=torch.float32)
        return out, scales, self._rms_norm(inp, residual, weight, eps, new_residual, out, scales, level)

    def _collective(
        self, operation: str, inp: torch.Tensor, out: torch.Tensor, level: str | None
    ) -> torch.Tensor:
        level = self.level if level is None else level
        if is_compiling():
            getattr(ops, operation)(self._handle, inp, out, level)
        else:  # torch's dispatcher would double the call's time on the host.
            find(self._handle).collective(operation, inp, out, level)
        return out

    def _rms_norm(
        self,
        inp: torch.Tensor,
        residual: torch.Tensor,
        weight: torch.Tensor,
        eps: float,
        new_residual: torch.Tensor | None,
        out: torch.Tensor,
        scales: torch.Tensor | None,
        level: str | None,
    ) -> torch.Tensor:
        if new_residual is None:
            new_residual = torch.empty_like(inp)
        arguments = (
            inp,
            residual,
            weight,
            eps,
            new_residual,
            out,
            scales,
            self.level if level is None else level,
        )
        if is_compiling():
            ops.all_reduce_rms_norm(self._handle, *arguments)
        else:
            find(self._handle).rms_norm(*arguments)
        return new_residual

    def tune(
        self,
        shapes: Iterable[int | Sequence[int]],
        dtype: torch.dtype,
        *,
        operation: str = "all_reduce",
        level: str | None = None,
        cache: str | os.PathLike[str] | None = None,
    ) -> TuneReport:
        """Finds the fastest plan for inputs of these shapes, which later calls and captures then use.

        All ranks call it together. `cache` is a file that keeps the plans between runs.
        """
        rank = find(self._handle)
        if operation not in OPERATIONS:
            raise refusal(f"operation must be one of {tuple(OPERATIONS)}, not {operation!r}")
        pieces = self.world_size if operation == "reduce_scatter" else 1
        counts = set()
        for shape in shapes:
            sizes = list(shape) if isinstance(shape, Iterable) else [shape]
            if min(sizes, default=0) < 0 or math.prod(sizes[:1]) % pieces:
                raise refusal(f"{operation} on {self.world_size} ranks takes no input of shape {sizes}")
            counts.add(math.prod(sizes) // pieces)
        if rank.kernels is None or rank.group is None or rank.kernels.spans_nodes() or dtype not in DTYPES:
            warnings.warn(
                "Nothing was tuned: these calls use torch.distributed", RuntimeWarning, stacklevel=2
            )
            return TuneReport(0, 0)
        measured, reused, problems = rank.kernels.tune(
            rank.group.gather_bytes,
            OPERATIONS[operation],
            DTYPES[dtype],
            sorted(counts),
            parse_level(self.level if level is None else level),
            None if cache is None else os.path.expanduser(cache),
            current_stream(rank.index),
        )
        for problem in problems:
            warnings.warn(problem, RuntimeWarning, stacklevel=2)
        return TuneReport(measured, reused)

    def check(self) -> None:
        """Raises the error of the first call that failed. It does not wait for the device."""
        _rank.check(self._handle)

    def abort(self) -> None:
        """Ends the waits of this rank's kernels and its peers', for good. Any thread may call it."""
        _rank.abort(self._handle)

    def completed_calls(self) -> int:
        """How many collectives our kernels have finished, by the device's count. It waits for the stream."""
        return find(self._handle).completed_calls()

    def close(self) -> None:
        """It is not collective and may be repeated, also once the process group is gone.

        A call in flight gets two seconds to hear from its peers, and then fills its output with NaN.
        """
        _rank.close(self._handle)

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(self, exception: object, *_: object) -> None:
        """Unlike `close`, it waits for the current stream's calls, however late the peers are."""
        try:
            if exception is None:
                _rank.finish(self._handle)
        finally:
            self.close()
