"""What the library needs from a torch.distributed group: set-up, the step across nodes, and a way out."""

import contextlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import quick_reduce._native as native

from ._device import DEVICE_TYPE, on_stream
from ._errors import refusal

DTYPES = {
    torch.float16: native.Dtype.FP16,
    torch.bfloat16: native.Dtype.BF16,
    torch.float32: native.Dtype.FP32,
}
_TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}

# torch 2.13 renamed them.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

CrossNode = tuple[Callable[[torch.Tensor, native.Dtype, int], None], Callable[[], None], bool]


class Group:
    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self.group = group
        self.device = device
        self.rank: int = dist.get_rank(group)
        self.world: int = dist.get_world_size(group)
        if self.rank < 0:
            raise refusal("this process is not a member of the group")

    def gather(self, mine: Any) -> list[Any]:
        """Every rank's object."""
        everyone = [mine] * self.world
        if self.world > 1:
            on_gpu = self.device.type == DEVICE_TYPE == "cuda"  # NCCL sends objects from the current device.
            with (
                torch.inference_mode(False),
                torch.cuda.device(self.device) if on_gpu else contextlib.nullcontext(),
            ):
                dist.all_gather_object(everyone, mine, self.group)
        return everyone

    def gather_bytes(self, mine: bytes) -> bytes:
        return b"".join(self.gather(mine))

    def _uses_nccl(self, group: dist.ProcessGroup | None) -> bool:
        return f"{self.device.type}:nccl" in dist.get_backend_config(group)

    def prepare_for_capture(self) -> None:
        """NCCL connects at its first call, which it cannot do during a capture."""
        if self._uses_nccl(self.group):
            dist.all_reduce(torch.zeros(1, device=self.device), group=self.group)

    def join(self, config: native.Config, across: dist.ProcessGroup | None = None) -> native.Rank:
        """Connects the ranks, or raises on all of them."""

        def connect(nodes: list[list[int]], local_rank: int) -> CrossNode:
            ranks = dist.get_process_group_ranks(self.group or dist.group.WORLD)
            columns = [[ranks[rank] for rank in column] for column in zip(*nodes, strict=True)]
            return self._connect(columns, local_rank, across, config.timeout)

        return native.Rank.join(
            self.rank, self.world, self.device.index or 0, self.gather_bytes, connect, config
        )

    def _connect(
        self, columns: list[list[int]], local_rank: int, across: dist.ProcessGroup | None, timeout: timedelta
    ) -> CrossNode:
        """`columns` holds, for each place in a node, the global ranks in that place."""
        # Every process of the job must take part in making a group.
        if self.world == dist.get_world_size() and all(self.gather(across is None)):
            backend = dist.get_backend_config(self.group)
            if self._uses_nccl(
                self.group
            ):  # Its watchdog ends the process, so our own timeout must come first.
                timeout += timedelta(seconds=30)
            across = [dist.new_group(column, timeout, backend) for column in columns][local_rank]
        expected = sorted(columns[local_rank])
        fits = across is not None and sorted(dist.get_process_group_ranks(across)) == expected
        if not all(self.gather(fits)) or across is None:
            raise refusal(f"the group spans nodes, so `across` must be this rank's group among {columns}")

        def add(data: torch.Tensor, dtype: native.Dtype, stream: int) -> None:
            with on_stream(stream, self.device):
                dist.all_reduce(data.view(_TORCH_DTYPES[dtype]), group=across)

        def abort() -> None:
            with contextlib.suppress(
                Exception
            ):  # The group may be gone, and the caller cannot take an error.
                across.abort()

        return add, abort, self._uses_nccl(across)

    def collective(self, operation: str, inp: torch.Tensor, out: torch.Tensor) -> None:
        """By torch.distributed alone."""
        inp, out = inp.detach().view(-1), out.detach().view(-1)
        if operation == "all_reduce":
            dist.all_reduce(out.copy_(inp), group=self.group)
        elif operation == "reduce_scatter":
            _reduce_scatter(out, inp, group=self.group)
        else:
            _all_gather(out, inp, group=self.group)
