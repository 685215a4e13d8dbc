"""A rank at the level of tensors: it checks them, and hands their addresses to the native module.

Operators can take only plain values, so every rank has a number by which they find it.
"""

import atexit
import contextlib
import functools
import itertools
import math

import torch

import quick_reduce._native as native

from ._device import current_stream, is_capturing
from ._errors import Error, refusal
from ._group import DTYPES, Group
from ._unfused import unfused_rms_norm

LEVELS: tuple[str, ...] = tuple(native.Level.__members__)
FP8_FORMATS = {
    torch.float8_e4m3fn: native.Rank.Fp8Format.E4M3,
    torch.float8_e4m3fnuz: native.Rank.Fp8Format.E4M3_FNUZ,
}
OPERATIONS = dict(native.Operation.__members__)
METHODS = (*OPERATIONS, "all_reduce_rms_norm")
MAX_HIDDEN: int = native.Rank.MAX_HIDDEN
_ALL_REDUCE = OPERATIONS["all_reduce"]

parse_level = functools.cache(lambda name: native.parse_level(str(name)))
_level_of = functools.cache(native.vllm_level_of)

_ranks: dict[int, "Rank"] = {}
_closing: list[native.Rank] = []
_handles = itertools.count(1)


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The order of dimensions in which the tensor is contiguous, if it has neither gaps nor overlaps."""
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True)


class Rank:
    """What `kernels` cannot take goes to `group`, or is refused if there is none."""

    def __init__(
        self, kernels: native.Rank | None, world: int, device: torch.device, group: Group | None = None
    ) -> None:
        self.kernels = kernels
        self.world = world
        self.device = device
        self.index = device.index or 0
        self.group = group
        self.settings: native.Settings = None  # QuickAllReduce's.
        self.served: tuple[str, ...] = ()  # The methods whose kernels serve this group.
        if kernels is not None:
            self.served = ("all_reduce",) if kernels.spans_nodes() else METHODS
        self.handle = next(_handles)
        _ranks[self.handle] = self

    def collective(self, operation: str, inp: torch.Tensor, out: torch.Tensor, name: str) -> None:
        try:
            level = parse_level(name)
            count = inp.numel()
            self._check("input", inp, inp.dtype, count)
            if operation == "reduce_scatter":
                if inp.dim() == 0 or len(inp) % self.world:
                    raise refusal(
                        f"the first dimension of {list(inp.shape)} is not a multiple of {self.world}"
                    )
                count //= self.world
            self._check("out", out, inp.dtype, count * self.world if operation == "all_gather" else count)
        except Exception:
            self.forfeit()
            raise
        dtype = DTYPES.get(inp.dtype)
        if self.kernels is not None and dtype is not None and operation in self.served:
            stream = current_stream(self.index)
            self.kernels.collective(
                OPERATIONS[operation],
                dtype,
                inp.data_ptr(),
                out.data_ptr(),
                count,
                level,
                False,
                False,
                stream,
            )
        else:
            self._way_out().collective(operation, inp, out)

    def vllm_all_reduce(
        self, inp: torch.Tensor, out: torch.Tensor, regime: int | None = None, cast: bool = False
    ) -> None:
        """Takes any dense layout, the same for both tensors. Without a `regime`, the settings decide."""
        try:
            # The usual case in one test: torch's dispatcher has already spent half of a call's host time.
            dtype = DTYPES.get(element := inp.dtype)
            if not (
                dtype is not None
                and out.dtype is element
                and inp.device == out.device == self.device
                and inp.is_contiguous()
                and out.is_contiguous()
                and inp.shape == out.shape
            ):
                self._check_dense(inp, out)
            if regime is None:
                level, pin_codec, cast = self.settings.decide(self.world, dtype, inp.nbytes)
            elif (level := _level_of(regime)) is None:
                raise refusal("level must not be NONE")
            else:
                pin_codec = True
        except Exception:
            self.forfeit()
            raise
        assert self.kernels is not None
        stream = current_stream(self.index)
        self.kernels.collective(
            _ALL_REDUCE, dtype, inp.data_ptr(), out.data_ptr(), inp.numel(), level, pin_codec, cast, stream
        )

    def rms_norm(
        self,
        inp: torch.Tensor,
        residual: torch.Tensor,
        weight: torch.Tensor,
        eps: float,
        new_residual: torch.Tensor,
        out: torch.Tensor,
        scales: torch.Tensor | None,
        name: str,
    ) -> None:
        """With `scales`, `out` is FP8."""
        try:
            level = parse_level(name)
            dtype, count, hidden = inp.dtype, inp.numel(), shape[-1] if (shape := inp.shape) else 0
            if hidden == 0 or not dtype.is_floating_point:
                raise refusal(f"input must be rows of floating-point values, not {dtype} {list(inp.shape)}")
            if not 0 <= eps < math.inf:
                raise refusal(f"eps must be finite and not negative, not {eps}")
            if scales is not None and out.dtype not in FP8_FORMATS:
                raise refusal(f"the FP8 type must be float8_e4m3fn or float8_e4m3fnuz, not {out.dtype}")
            self._check("input", inp, dtype, count)
            self._check("residual", residual, dtype, count)
            self._check("weight", weight, dtype, hidden)
            if new_residual is not residual:
                self._check("new_residual", new_residual, dtype, count)
            if out is not inp:
                self._check("out", out, dtype if scales is None else out.dtype, count)
            if scales is not None:
                self._check("scales", scales, torch.float32, count // hidden)
        except Exception:
            self.forfeit()
            raise
        fused = "all_reduce_rms_norm" in self.served and hidden <= MAX_HIDDEN
        if self.kernels is not None and fused and dtype in DTYPES:
            self.kernels.rms_norm(
                DTYPES[dtype],
                count // hidden,
                hidden,
                inp.data_ptr(),
                residual.data_ptr(),
                weight.data_ptr(),
                eps,
                new_residual.data_ptr(),
                out.data_ptr(),
                None if scales is None else FP8_FORMATS[out.dtype],
                0 if scales is None else scales.data_ptr(),
                level,
                current_stream(self.index),
            )
        else:
            sums = torch.empty_like(inp)
            self.collective("all_reduce", inp, sums, name)
            unfused_rms_norm(sums, residual, weight, eps, new_residual, out, scales)

    def completed_calls(self) -> int:
        return 0 if self.kernels is None else int(self.kernels.completed_calls(current_stream(self.index)))

    def forfeit(self) -> None:
        """For a refused call: peers that made theirs then get an error, not the next call's data."""
        if self.kernels is not None:
            with contextlib.suppress(Error):
                # The library counts the calls that it refuses, and it refuses null tensors.
                level, stream = native.Level.FP, current_stream(self.index)
                self.kernels.collective(_ALL_REDUCE, native.Dtype.FP32, 0, 0, 1, level, False, False, stream)

    def _way_out(self) -> Group:
        if self.group is None:
            raise refusal("the kernels cannot take this call, and there is no process group to pass it to")
        return self.group

    def _check_dense(self, inp: torch.Tensor, out: torch.Tensor) -> None:
        if inp.dtype not in DTYPES:
            raise refusal(f"input must be float16, bfloat16 or float32, not {inp.dtype}")
        if out.shape != inp.shape:
            raise refusal(f"out must have the input's shape {list(inp.shape)}, not {list(out.shape)}")
        order = memory_order(inp)
        self._check("input", inp.permute(order), inp.dtype, inp.numel(), "dense")
        self._check("out", out.permute(order), inp.dtype, inp.numel(), "laid out like the input")

    def _check(
        self, name: str, tensor: torch.Tensor, dtype: torch.dtype, count: int, layout: str = "contiguous"
    ) -> None:
        if tensor.device != self.device:
            raise refusal(
                f"{name} must be on the communicator's device, {self.device}, not on {tensor.device}"
            )
        if tensor.dtype is not dtype:
            raise refusal(f"{name} must be {dtype}, not {tensor.dtype}")
        if tensor.numel() != count:
            raise refusal(f"{name} must have {count} values, not {tensor.numel()}")
        if not tensor.is_contiguous():
            raise refusal(f"{name} must be {layout}")


def find(handle: int) -> Rank:
    try:
        return _ranks[handle]
    except KeyError:
        raise refusal("the communicator has been closed, or the handle is not one") from None


def check(handle: int) -> None:
    if (kernels := find(handle).kernels) is not None:
        kernels.check()


def finish(handle: int) -> None:
    """Waits for the current stream, and raises if a call fails meanwhile."""
    try:
        check(handle)
    except Error:
        return  # It is closed or has failed, so nothing is waiting.
    if not is_capturing():
        find(handle).completed_calls()
        check(handle)


def abort(handle: int) -> None:
    if (rank := _ranks.get(handle)) is not None and rank.kernels is not None:
        rank.kernels.abort()


def close(handle: int) -> None:
    """It is not collective, uses no process group, and may be repeated."""
    if (rank := _ranks.pop(handle, None)) is not None:
        rank.group = None
        if rank.kernels is not None:
            _closing.append(rank.kernels)
    # Closing would spoil a capture, during which the garbage collector may well run. The next close does it.
    while _closing and not is_capturing():
        _closing.pop().close()


@atexit.register
def _close_all() -> None:
    """While the interpreter and the GPU runtime are still whole."""
    for handle in [*_ranks, 0]:  # 0 is no handle, but clears what a capture held up.
        close(handle)
