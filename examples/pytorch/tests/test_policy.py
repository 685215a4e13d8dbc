"""What vLLM's own tests ask of the class, with no group and no device."""

import pickle
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from quick_reduce import QuickAllReduce, QuickReduceRegime

MIB = 1 << 20


def bare(world=2, level=QuickReduceRegime.FP, cast=False, most=2048 * MIB, disabled=False):
    quick = QuickAllReduce.__new__(QuickAllReduce)
    quick.disabled = disabled
    quick.world_size = world
    quick.use_fp16_kernels = cast
    quick.qr_quant_level = level
    quick.qr_max_size = most
    return quick


def message(size, dtype=torch.float16):
    return torch.empty(size // dtype.itemsize, dtype=dtype, device="meta" if size > 8 * MIB else "cpu")


def test_constants():
    regimes = {regime.name: regime.value for regime in QuickReduceRegime}
    assert regimes == {"FP": 0, "INT8": 1, "INT6": 2, "INT4": 3, "NONE": 4}
    assert pickle.loads(pickle.dumps(QuickReduceRegime.INT4)) is QuickReduceRegime.INT4
    assert QuickAllReduce._SUPPORTED_WORLD_SIZES == [2, 4, 8]
    assert QuickAllReduce._SUPPORTED_DTYPES == [torch.float16, torch.bfloat16]
    assert len(QuickAllReduce._QR_MIN_SIZE) == 6
    assert QuickAllReduce._QR_MIN_SIZE[torch.float16, 4] == [1 * MIB, 16 * MIB, 4 * MIB, 2 * MIB]
    assert QuickAllReduce._QR_MIN_SIZE[torch.bfloat16, 8] == [16 * MIB, 2048 * MIB, 2048 * MIB, 2048 * MIB]


def test_every_threshold_is_the_smallest_message_taken():
    for (dtype, world), sizes in QuickAllReduce._QR_MIN_SIZE.items():
        for regime, size in enumerate(sizes):
            quick = bare(world, QuickReduceRegime(regime))
            assert quick.qr_quant_level is QuickReduceRegime(regime)
            assert quick.should_quick_allreduce(message(size, dtype)) is True
            assert quick.should_quick_allreduce(message(size - 16, dtype)) is False


@pytest.mark.parametrize(
    ("quick", "tensor", "reason"),
    [
        (bare(), message(MIB), None),
        (bare(), message(MIB).view(512, -1).T, None),
        (bare(cast=1), message(MIB, torch.bfloat16), None),
        (bare(), message(MIB, torch.bfloat16), "below the minimum"),
        (bare(), message(4 * MIB, torch.float32), "fp16, bf16"),
        (bare(), message(4 * MIB, torch.int32), "fp16, bf16"),
        (bare(), message(10), "multiples of 16"),
        (bare(), message(4 * MIB)[::2], "gaps"),
        (bare(), message(MIB).view(512, -1)[0].expand(512, -1), "overlaps"),
        (bare(most=MIB), message(MIB + 16), "above the maximum"),
        (bare(disabled=True), message(MIB), "disabled"),
        (bare(level=QuickReduceRegime.NONE), message(MIB), "NONE"),
    ],
)
def test_refusals_carry_their_reason(quick, tensor, reason):
    assert quick.should_quick_allreduce(tensor) is (reason is None)
    assert quick.refusal(tensor) is None if reason is None else reason in quick.refusal(tensor)


@pytest.mark.parametrize(
    ("name", "available"),
    [("gfx942:sramecc+:xnack-", True), ("gfx950", True), ("gfx90a", False), ("", False), (None, False)],
)
def test_architecture_probe(name, available):
    failure = RuntimeError("no GPU") if name is None else None
    properties = SimpleNamespace(gcnArchName=name)
    with mock.patch("torch.cuda.get_device_properties", return_value=properties, side_effect=failure):
        assert QuickAllReduce.__new__(QuickAllReduce)._rocm_arch_available() is available


def test_an_object_without_a_group_closes():
    quick = bare()
    quick.close()
    with pytest.raises(ValueError, match="disabled"):
        quick.quick_all_reduce(message(MIB))
