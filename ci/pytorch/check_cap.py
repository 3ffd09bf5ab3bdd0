#!/usr/bin/env python3
"""Checks that jobs with CUDA graphs run under the cap that `ferrule replay --find-cap` gives, and fail 15% below.

usage: check_cap.py

It needs a GPU with 32 GiB free, ferrule_torch.py on Python's path, and `ferrule` on PATH.
"""

import json
import multiprocessing
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import ferrule_torch
import torch
from libraries import check

MIB = 1 << 20
# A snapshot lacks what libraries hold. cuBLAS takes about 66 MiB for each of two threads.
LIBRARIES = 136 * MIB
WIDTH, TOKENS = 1024, 512

# A job returns its graphs, so that their pools are in the snapshot.
Job = Callable[[], object]


def temporary_then_tensor() -> object:
    total = torch.zeros(1, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total += torch.ones(256 * MIB, device="cuda").sum()
    tensor = torch.ones(256 * MIB, device="cuda")
    graph.replay()
    return graph, tensor


def transformer() -> Any:
    layer = torch.nn.TransformerEncoderLayer(WIDTH, 16, 4 * WIDTH, batch_first=True, device="cuda")
    return torch.nn.TransformerEncoder(layer, 4)


def warm_up(step: Callable[[], object]) -> None:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.synchronize()


def captured_training() -> object:
    """A whole step is one graph, and a larger batch is evaluated between its replays."""
    model = transformer()
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
    batch = torch.randn(8, TOKENS, WIDTH, device="cuda")

    def step() -> None:
        model(batch).square().mean().backward()
        optimizer.step()

    warm_up(step)
    optimizer.zero_grad()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    for _ in range(3):
        graph.replay()
        with torch.no_grad():
            model(torch.randn(32, TOKENS, WIDTH, device="cuda"))
    return graph, model, optimizer, batch


def graphs_that_share_a_pool() -> object:
    """A server's graph for each size of batch, largest first, and then its cache."""
    model = transformer().eval().requires_grad_(False)
    batch = torch.randn(48, TOKENS, WIDTH, device="cuda")
    warm_up(lambda: model(batch[:1]))
    pool = torch.cuda.graph_pool_handle()
    graphs = []
    for size in (48, 20, 8, 3, 1):
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], pool=pool):
            model(batch[:size])
    cache = torch.zeros(128 * MIB, device="cuda")
    for graph in graphs:
        graph.replay()
    return graphs, model, batch, cache


JOBS: list[Job] = [temporary_then_tensor, captured_training, graphs_that_share_a_pool]


def record(job: Job, snapshot: Path) -> None:
    torch.cuda.memory._record_memory_history(stacks="python")
    kept = job()
    torch.cuda.memory._dump_snapshot(str(snapshot))
    del kept


def runs_under(job: Job, cap: int) -> bool:
    ferrule_torch.install(cap=cap + LIBRARIES, whole=True)
    try:
        kept = job()
    except torch.OutOfMemoryError:
        return False
    torch.cuda.synchronize()
    del kept
    return True


def smallest_cap(snapshot: Path) -> int:
    report = subprocess.check_output(["ferrule", "replay", snapshot, "--find-cap", "--json"])
    return int(json.loads(report)["smallest_cap"])


def in_new_processes(function: Callable[..., Any], calls: list[tuple[Any, ...]]) -> list[Any]:
    """A process keeps the allocator that it first used, so each call has its own."""
    pools = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in calls]
    futures = [pool.submit(function, *call) for pool, call in zip(pools, calls, strict=True)]
    return [future.result() for future in futures]


def main() -> None:
    if len(sys.argv) != 1:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        snapshots = {job: Path(folder, f"{job.__name__}.pickle") for job in JOBS}
        in_new_processes(record, list(snapshots.items()))
        caps = {job: smallest_cap(snapshot) for job, snapshot in snapshots.items()}
    trials = [(job, cap * percent // 100) for job, cap in caps.items() for percent in (100, 85)]
    wrong = 0
    for (job, cap), ran in zip(trials, in_new_processes(runs_under, trials), strict=True):
        print(f"{job.__name__} {'runs' if ran else 'runs out of memory'} under {cap // MIB} MiB", flush=True)
        wrong += ran != (cap == caps[job])
    check(wrong == 0, "each job runs under its cap, and not 15% below")


if __name__ == "__main__":
    main()
