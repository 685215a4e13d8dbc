"""The operators of `torch.ops.quick_reduce`: vLLM's six, and those that torch.compile calls."""

from collections.abc import Callable
from typing import Any

import torch

import quick_reduce._native as native

from . import _rank
from ._device import resolve
from ._errors import refusal
from ._rank import Rank, find

_library = torch.library.Library("quick_reduce", "DEF")


def _define(schema: str, function: Callable[..., Any]) -> None:
    name = _library.define(schema)
    _library.impl(name, function, "CompositeExplicitAutograd")
    if "!" in schema:  # It returns nothing, so there is nothing for a tracer to work out.
        torch.library.register_fake(f"quick_reduce::{name}", lambda *_, **__: None, lib=_library)


def _init(rank: int, world_size: int, max_bytes: int | None = None) -> int:
    """`max_bytes` has no effect: one workspace serves every size."""
    device = resolve(None)
    if max(abs(rank), abs(world_size)) >= 2**31:
        raise refusal(f"there is no rank {rank} of {world_size}")
    return Rank(native.Rank.create(rank, world_size, device.index or 0), world_size, device).handle


def _kernels(handle: int) -> native.Rank:
    if (kernels := find(handle).kernels) is None:
        raise refusal("the handle must come from init_custom_qr")
    return kernels


def _get_handle(handle: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(_kernels(handle).export_handle()), dtype=torch.uint8)


def _open_handles(handle: int, handles: list[torch.Tensor]) -> None:
    if any(tensor.dtype != torch.uint8 or tensor.dim() != 1 for tensor in handles):
        raise refusal("handles must be the uint8 tensors that qr_get_handle returns")
    _kernels(handle).open_handles([bytes(tensor.tolist()) for tensor in handles])


def _vllm_all_reduce(
    handle: int, inp: torch.Tensor, out: torch.Tensor, level: int | None = None, cast: bool = False
) -> None:
    find(handle).vllm_all_reduce(inp, out, level, cast)


def _collective(operation: str) -> Callable[..., None]:
    return lambda handle, inp, out, level: find(handle).collective(operation, inp, out, level)


_define("init_custom_qr(int rank, int world_size, int? max_bytes=None) -> int", _init)
_define("qr_get_handle(int handle) -> Tensor", _get_handle)
_define("qr_open_handles(int handle, Tensor[] handles) -> ()", _open_handles)
_define(
    "qr_all_reduce(int handle, Tensor inp, Tensor(a!) out, int level, bool cast=False) -> ()",
    _vllm_all_reduce,
)
_define("qr_max_size() -> int", lambda: native.VLLM_MAX_BYTES)
_define("qr_destroy(int handle) -> ()", _rank.close)

_define("quick_all_reduce(int handle, Tensor inp, Tensor(a!) out) -> ()", _vllm_all_reduce)
for _operation in _rank.OPERATIONS:
    _define(f"{_operation}(int handle, Tensor inp, Tensor(a!) out, str level) -> ()", _collective(_operation))
_define(
    "all_reduce_rms_norm(int handle, Tensor inp, Tensor residual, Tensor weight, float eps,"
    " Tensor(a!) new_residual, Tensor(b!) out, Tensor(c!)? scales, str level) -> ()",
    lambda handle, *arguments: find(handle).rms_norm(*arguments),
)

ops = torch.ops.quick_reduce
