#!/usr/bin/env python3
"""Checks the gfx942 and gfx950 assembly for memory ordering and scratch use, and prints instruction counts.

Usage: check.py HIP_COMPILER
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
VALUES_PER_STEP = 8 * 32
DRAIN = "s_waitcnt vmcnt(0)"
MOST_SCRATCH = {"kernels.cpp": 0, "norm_kernels.cpp": 72}


@dataclass
class Kernel:
    name: str
    code: list[str]
    scratch: int
    waves: int

    def count(self, pattern: str) -> int:
        return sum(1 for line in self.code if re.match(pattern, line))


def compile_kernels(compiler: str, source: str, target: str) -> list[Kernel]:
    flags = ["-x", "hip", "-std=c++17", "-O3", f"--offload-arch={target}", "--cuda-device-only", "-S", "-o-"]
    assembly = subprocess.check_output([compiler, *flags, f"-I{HERE.parents[1] / 'include'}", HERE / source])
    text = subprocess.check_output(["c++filt"], input=assembly).decode()
    pattern = (
        r"^void ([^\n]*?)\([^\n]*: +; @.*?\n(.*?)^\.Lfunc_end.*?; ScratchSize: (\d+).*?; Occupancy: (\d+)"
    )
    kernels = []
    for name, body, scratch, waves in re.findall(pattern, text, re.DOTALL | re.MULTILINE):
        lines = (line.split(";")[0].strip() for line in body.splitlines())
        short = re.sub(r"quick_reduce::v0_hip::(detail::)?|, __hip_bfloat16|__hip_bfloat16, ", "", name)
        kernels.append(Kernel(short, [line for line in lines if line], int(scratch), int(waves)))
    if not kernels:
        sys.exit(f"found no kernel in {source}")
    return kernels


def memory_events(kernel: Kernel) -> list[str]:
    """The instructions that matter to ordering, as they stand in the text."""
    wanted = r"(global|buffer|flat)_|s_barrier|s_waitcnt.* vmcnt\(0\)"
    return [DRAIN if "vmcnt(0)" in line else line for line in kernel.code if re.match(wanted, line)]


def ordering_faults(kernel: Kernel) -> Iterator[str]:
    events = memory_events(kernel)
    for event in events:
        if event.startswith("flat_"):
            yield f"flat access: {event}"
        # Tensors move as vectors or single elements, and the table of peers is read as pointers.
        tensor = re.match(r"global_((load|store)_(dwordx4|u?short)|load_dwordx2)", event)
        if "norm_kernel" in kernel.name:  # FP8 codes and their scales.
            tensor = tensor or re.match(r"global_store_(byte|dword)", event)
        if re.match(r"(global|buffer)_(load|store)", event) and not tensor and "sc0 sc1" not in event:
            yield f"no system scope: {event}"
    if re.search(r"pipelined_\w*kernel<(?!FpCodec)", kernel.name) and not kernel.count(
        r"global_store_short .* sc0 sc1"
    ):
        yield "no system scope on the scales"
    if not kernel.count(r"global_load_dwordx2 .* sc0 sc1"):
        yield "no system scope on the polls"

    releases = [i for i, event in enumerate(events) if event.startswith("buffer_wbl2 sc0 sc1")]
    if not releases:
        yield "no write-back before a flag"
    for i in releases:
        after = [event for event in events[i + 1 :] if event != DRAIN]
        if events[i + 1] != DRAIN or not re.match(r"global_store_dword .* sc0 sc1", after[0]):
            yield "a write-back is not followed by a wait and then the flag"
    drained = sum(1 for pair in zip(events, events[1:], strict=False) if pair == (DRAIN, "s_barrier"))
    if drained < len(releases):
        yield f"{len(releases)} flags, but only {drained} barriers follow a drain"
    if kernel.count("buffer_inv sc0 sc1") < len(releases):
        yield "a flag is not followed by an acquire"


def check_the_check(kernel: Kernel) -> None:
    """Each of these edits breaks the ordering, and must be noticed."""
    for old, new in [
        (" sc0 sc1", ""),
        ("vmcnt(0)", "vmcnt(1)"),
        ("buffer_inv", "s_nop"),
        ("buffer_wbl2", "s_nop"),
    ]:
        broken = Kernel(kernel.name, [line.replace(old, new) for line in kernel.code], 0, 0)
        if not any(ordering_faults(broken)):
            sys.exit(f"the check misses the loss of '{old}'")


def main(compiler: str) -> int:
    faults = []
    for target in ["gfx942", "gfx950"]:
        for source, most in MOST_SCRATCH.items():
            for kernel in compile_kernels(compiler, source, target):
                name = f"{target} {kernel.name}"
                print(f"{name}: {kernel.waves} waves a SIMD, {kernel.scratch} bytes of scratch")
                faults += [f"{name}: {problem}" for problem in ordering_faults(kernel)]
                if kernel.scratch > most:
                    faults.append(f"{name}: uses more than {most} bytes of scratch")
                check_the_check(kernel)
        for kernel in compile_kernels(compiler, "unrolled.cpp", target):
            wide, accesses = (
                kernel.count(r"(global|buffer)_\w+_dwordx4"),
                kernel.count(r"(global|buffer)_(load|store)"),
            )
            print(
                f"{target} {kernel.name}: {kernel.count('v_') / VALUES_PER_STEP:.1f} vector instructions a value, "
                f"{wide} of {accesses} accesses of 16 bytes, {kernel.count('v_pk_fma_f16')} packed fp16 fmas"
            )
            if kernel.count("buffer_store_dwordx4") < 2 * 7:
                faults.append(f"{target} {kernel.name}: not unrolled, so the count means nothing")
            if bool(kernel.count(r"v_pk_fma_f16")) != bool(re.search("CastBf16ToFp16|Accurate", kernel.name)):
                faults.append(
                    f"{target} {kernel.name}: packed fp16 arithmetic does not follow the cast policy"
                )
    print("\n".join(faults) or "ordering and scratch are as they should be")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
