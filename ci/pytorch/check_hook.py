#!/usr/bin/env python3
"""Checks PyTorch on the hook, behind a MemPool and as the whole allocator. It needs a GPU.

usage: check_hook.py pool|whole PATH_OF_libferrule_hook.so
       check_hook.py native

tools/hook/python must be on PYTHONPATH. Each mode ends by printing the losses of a training run,
which must be the same in all three.
"""

import gc
import os
import sys
import threading
import traceback
from collections.abc import Callable

import ferrule_torch
import torch
from ferrule_torch import Arena
from training import losses_of_training

MIB = 1 << 20
CAP = 1024 * MIB
# About a tenth of a second.
BUSY_CYCLES = 200_000_000


def require(holds: object, fault: str) -> None:
    if not holds:
        raise AssertionError(fault)


def mebibytes(count: int, value: int = 0) -> torch.Tensor:
    return torch.full((count * MIB,), value, dtype=torch.uint8, device="cuda")


def empty_cache_releases_memory(arena: Arena) -> None:
    with arena.use():
        kept, dropped = mebibytes(64, 7), mebibytes(256)
    require(arena.stats().live == 320 * MIB, f"the tensors are not in the arena: {arena.stats()}")
    require(torch.cuda.memory_allocated() == 320 * MIB, f"PyTorch counts {torch.cuda.memory_allocated()}")
    del dropped
    arena.empty_cache()
    require(arena.stats().reserved == 64 * MIB, f"{arena.stats()}")
    require(kept[-1].item() == 7, "a live tensor changed")
    del kept
    arena.empty_cache()
    require(arena.stats().reserved == 0, f"{arena.stats()}")


def read_on_a_busy_stream(arena: Arena, *, record: bool) -> int:
    """What a side stream reads from a tensor of ones that is dropped before its turn."""
    side = torch.cuda.Stream()
    with arena.use():
        result, source = mebibytes(32), mebibytes(32, 1)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(BUSY_CYCLES)
            result.copy_(source)
        if record:
            source.record_stream(side)
        del source
        successors = [mebibytes(32, 2) for _ in range(4)]
    torch.cuda.synchronize()
    del successors
    return int(result[-1].item())


def record_stream_keeps_a_tensor(arena: Arena) -> None:
    # The first run loads the kernels, which waits for the device.
    reads = [read_on_a_busy_stream(arena, record=record) for record in (True, True, False)]
    require(reads[1] == 1, "the side stream read a later tensor's data")
    require(reads[2] == 2, "even with no record_stream nothing is overwritten, so this shows nothing")


def it_recovers_from_out_of_memory(arena: Arena) -> None:
    with arena.use():
        first = mebibytes(600, 1)
        try:
            second = mebibytes(600)
        except torch.OutOfMemoryError:
            pass
        else:
            raise AssertionError(f"it went past the cap, at {second.data_ptr():#x}")
        require(first[-1].item() == 1, "a live tensor changed")
        del first
        arena.empty_cache()
        require(mebibytes(800, 3)[-1].item() == 3, "the tensor after it is wrong")
    require(800 * MIB <= arena.stats().peak_reserved <= CAP, f"{arena.stats()}")


def threads_allocate_at_once(arena: Arena) -> None:
    together, seen = threading.Barrier(4, timeout=10), {}

    def work(value: int) -> None:
        with torch.cuda.stream(torch.cuda.Stream()), arena.use():
            tensor = mebibytes(32, value)
            together.wait()
            arena.empty_cache()
            seen[value] = (tensor[-1].item(), arena.stats().live >= 128 * MIB)
            together.wait()

    threads = [threading.Thread(target=work, args=(value,)) for value in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    require(seen == {value: (value, True) for value in range(4)}, f"{seen}")


def a_graph_replays_after_a_wake(arena: Arena) -> None:
    def step() -> torch.Tensor:
        return torch.relu(inputs @ weights) @ weights + 1

    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with arena.use():
        weights, inputs = torch.randn(2048, 2048, device="cuda"), torch.zeros(2048, 2048, device="cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            step()
        torch.cuda.synchronize()
    arena.empty_cache()
    before = arena.stats().live
    with arena.use(), arena.graph(graph, stream=side):
        outputs = step()
    arena.empty_cache()
    require(arena.stats().live >= before + 32 * MIB, f"the graph's memory is not in the arena: {arena.stats()}")

    with arena.use():
        bystanders = [mebibytes(16, 9) for _ in range(4)]
    inputs.normal_()
    expected = step().cpu()
    arena.sleep()
    require(arena.stats().asleep and arena.stats().reserved == 0, f"{arena.stats()}")
    arena.wake()
    graph.replay()
    require(torch.allclose(outputs.cpu(), expected, rtol=1e-3, atol=1.0), "the replay's result differs")
    require(all(bool((tensor.cpu() == 9).all()) for tensor in bystanders), "the replay overwrote a tensor")

    del graph, outputs, bystanders
    gc.collect()
    # cuBLAS may have taken a workspace for the default stream since.
    torch._C._cuda_clearCublasWorkspaces()
    arena.empty_cache()
    require(arena.stats().live <= before, f"the graph's memory was not released: {arena.stats()}")


CHECKS: list[Callable[[Arena], None]] = [
    empty_cache_releases_memory,
    record_stream_keeps_a_tensor,
    it_recovers_from_out_of_memory,
    threads_allocate_at_once,
    a_graph_replays_after_a_wake,
]


def main() -> int:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    if sys.argv[1:] == ["native"]:
        print("losses", losses_of_training(torch))
        return 0
    if len(sys.argv) != 3 or sys.argv[1] not in ("pool", "whole"):
        sys.exit(__doc__)
    mode, library = sys.argv[1:]
    arena = ferrule_torch.install(cap=CAP, whole=mode == "whole", library=library)
    failures = 0
    for check in CHECKS:
        claim = f"PyTorch, {mode}: {check.__name__.replace('_', ' ')}"
        try:
            check(arena)
            print(f"PASS {claim}", flush=True)
        except Exception as error:
            traceback.print_exc()
            print(f"FAIL {claim}: {error}", flush=True)
            failures += 1
        gc.collect()
        arena.empty_cache()
    with arena.use():
        print("losses", losses_of_training(torch))
    return failures


if __name__ == "__main__":
    sys.exit(main())
