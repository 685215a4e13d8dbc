"""Closing, at the worst moments."""

import gc
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from ranks import DEVICE, ON_GPU, assert_equal, on_ranks, problem

from quick_reduce import Communicator, QuickAllReduce

# Each rank uses one of everything, destroys the process group, and leaves in its own way.
PROGRAM = """
import sys, time, torch, torch.distributed as dist, quick_reduce
rank, store = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
comm, nodes = quick_reduce.Communicator(), quick_reduce.Communicator(node=str(rank))
quick = quick_reduce.QuickAllReduce(None, comm.device, policy="native")
torch.ops.quick_reduce.init_custom_qr(rank, 2)
ones = torch.ones(8, device=comm.device)
assert quick.quick_all_reduce(nodes.all_reduce(comm.all_reduce(ones))).tolist() == [8] * 8
dist.barrier()
dist.destroy_process_group()
if rank == 1:
    time.sleep(1)
    comm.close()
    nodes.close()
    del quick
print("done")
"""


def test_after_the_process_group_and_at_exit(tmp_path):
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", PROGRAM, str(rank), tmp_path / "store"],
            env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        for rank in ranks:
            lines = rank.communicate(timeout=120)[0].splitlines()
            assert ([line for line in lines if not line.startswith("[Gloo]")], rank.returncode) == (
                ["done"],
                0,
            )
    finally:
        for rank in ranks:
            rank.kill()


@on_ranks(2)
def test_leaving_a_with_block_waits_for_a_late_peer():
    mine, expected = problem(64)
    with Communicator() as comm:
        time.sleep(4 * comm.rank)
        out = comm.all_reduce(mine)
    assert_equal(out, expected)


@pytest.mark.skipif(ON_GPU, reason="it counts the host back end's mappings")
@on_ranks(2)
def test_dropped_communicators_give_their_memory_back():
    def workspaces():
        return Path("/proc/self/maps").read_text().count("memfd:quick_reduce")

    gc.collect()
    before = workspaces()
    held = Communicator()
    assert workspaces() >= 2
    for _ in range(10):
        Communicator().all_reduce(torch.ones(4))
        QuickAllReduce(None, DEVICE, policy="native")
    held.close()
    assert workspaces() <= before + 2  # The last ones may be waiting for the peer to unmap them.
