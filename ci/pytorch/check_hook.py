#!/usr/bin/env python3
"""Checks `ferrule_torch`, on PyTorch's own allocator and as the whole allocator. It needs a GPU.

usage: check_hook.py default|whole|without

ferrule_torch.py and ci/programs must be on PYTHONPATH, and `ferrule` on PATH. Each mode ends by printing
the losses of a training run, which must be the same in all three.
"""

import gc
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

# The run to compare with has no hook, since PyTorch has loaded the driver first.
if sys.argv[1:] == ["without"]:
    import torch

import ferrule_torch
import torch
import workloads
from ferrule_torch import Arena
from training import losses_of_training

MIB = 1 << 20
CAP = 1024 * MIB
RECORD = Path(tempfile.gettempdir(), f"check_hook.{os.getpid()}.pickle")
# About a tenth of a second.
BUSY_CYCLES = 200_000_000


def require(holds: object, fault: str) -> None:
    if not holds:
        raise AssertionError(fault)


def mebibytes(count: int, value: int = 0) -> torch.Tensor:
    return torch.full((count * MIB,), value, dtype=torch.uint8, device="cuda")


def empty_cache_releases_memory(arena: Arena) -> None:
    kept, dropped = mebibytes(64, 7), mebibytes(256)
    require(arena.stats().live == 320 * MIB, f"the tensors are not counted: {arena.stats()}")
    require(torch.cuda.mem_get_info() == (CAP - 320 * MIB, CAP), f"the device has {torch.cuda.mem_get_info()}")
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
        for size in range(100, 900, 100):
            mebibytes(size)
        require(mebibytes(800, 3)[-1].item() == 3, "the tensor after it is wrong")
    require(800 * MIB <= arena.stats().peak_reserved <= CAP, f"{arena.stats()}")


def threads_allocate_at_once(arena: Arena) -> None:
    together, seen = threading.Barrier(4, timeout=10), {}

    def work(value: int) -> None:
        with torch.cuda.stream(torch.cuda.Stream()), arena.tag("threads"):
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


def a_replay_wakes_it(arena: Arena) -> None:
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
    graph.replay()
    require(torch.allclose(outputs.cpu(), expected, rtol=1e-3, atol=1.0), "the replay's result differs")
    require(all(bool((tensor.cpu() == 9).all()) for tensor in bystanders), "the replay overwrote a tensor")

    del graph, outputs, bystanders
    gc.collect()
    # cuBLAS may have taken a workspace for the default stream since.
    torch._C._cuda_clearCublasWorkspaces()
    arena.empty_cache()
    require(arena.stats().live <= before, f"the graph's memory was not released: {arena.stats()}")


class Rotary(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(2048, 2048)
        self.register_buffer("frequencies", torch.arange(2048.0), persistent=False)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.linear(inputs) * self.frequencies


def host_bytes() -> int:
    rows = map(json.loads, subprocess.check_output(["ferrule", "ps", "--json"]).splitlines())
    return int(next(row["host"] for row in rows if row["pid"] == os.getpid()))


def a_discard_keeps_other_tags_and_buffers(arena: Arena) -> None:
    with arena.tag("weights"):
        model = Rotary().cuda()
    with arena.tag("cache"):
        cache = mebibytes(600, 1)
    inputs = torch.ones(1, 2048, device="cuda")
    expected, state = model(inputs).cpu(), {name: it.cpu() for name, it in model.state_dict().items()}
    arena.sleep(discard=["cache"])
    require(arena.stats().reserved == 0 and host_bytes() < 200 * MIB, f"it saved {host_bytes()} bytes")
    answers: list[Any] = []
    request = threading.Thread(target=lambda: answers.append(model(inputs).cpu()))
    request.start()
    request.join(0.3)
    require(not answers and arena.stats().asleep, "it woke unasked")
    arena.wake()
    request.join()
    require(torch.equal(answers[0], expected), "what was kept has changed")
    for discard in (["weights", "cache"], True):
        arena.sleep(discard=discard)
        require(host_bytes() < 200 * MIB, f"it saved {host_bytes()} bytes")
        arena.wake()
        model.load_state_dict(state)
        require(torch.equal(model(inputs.fill_(1)).cpu(), expected), "a buffer was lost")
    del cache
    torch.cuda.empty_cache()
    require(arena.stats().reserved < 200 * MIB, f"tagged memory was not released: {arena.stats()}")


def it_holds_nothing_by_choice(arena: Arena) -> None:
    tensor = mebibytes(64, 5)
    arena.sleep(release_context=True)
    listed = subprocess.check_output(["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"], text=True)
    require(str(os.getpid()) not in listed.split(), "it is still on the GPU")
    require(tensor.sum().item() == 5 * 64 * MIB, "the tensor changed")


def the_record_names_our_lines(arena: Arena) -> None:
    def hold() -> torch.Tensor:
        return torch.empty(1000 * MIB - arena.stats().reserved, dtype=torch.uint8, device="cuda")

    hold()
    arena.write_record()
    report = json.loads(subprocess.check_output(["ferrule", "replay", RECORD, "--json", "--passes=1"]))
    site = report["holders"][0]["site"]
    require(f"hold at {__file__}:{hold.__code__.co_firstlineno + 1}" in site, f"the largest holder is {site}")


def double(tensors: Any) -> None:
    for tensor in tensors.get():
        tensor *= 2
    torch.cuda.synchronize()


def shared_tensors_stay_awake(arena: Arena) -> None:
    context = multiprocessing.get_context("spawn")
    queue, tensors = context.SimpleQueue(), [mebibytes(300, 3), torch.full((8,), 3, device="cuda")]
    child = context.Process(target=double, args=(queue,))
    child.start()
    queue.put(tensors)
    arena.sleep()
    child.join()
    require(child.exitcode == 0 and arena.stats().asleep, f"the child ended with {child.exitcode}")
    require([it[-1].item() for it in tensors] == [6, 6], "the child's writes were lost")


def a_compiled_step_runs_once_for_each_call(arena: Arena) -> None:
    step = torch.compile(lambda count: count.add_(1) * 2, mode="reduce-overhead")
    count = torch.zeros(1024, device="cuda")
    torch._dynamo.mark_static_address(count)
    for steps in range(1, 5):
        require(step(count)[0].item() == 2 * steps, f"after {steps} steps it has counted {count[0].item()}")
        arena.sleep()


def generate_works_with_a_static_cache(arena: Arena) -> None:
    generate = workloads.torch_generate()[0]
    first = generate()
    for _ in range(3):
        arena.sleep()
        require((generate() == first).all(), "the tokens differ")


CHECKS: list[Callable[[Arena], None]] = [
    empty_cache_releases_memory,
    record_stream_keeps_a_tensor,
    it_recovers_from_out_of_memory,
    threads_allocate_at_once,
    a_replay_wakes_it,
    a_discard_keeps_other_tags_and_buffers,
    the_record_names_our_lines,
    it_holds_nothing_by_choice,
    a_compiled_step_runs_once_for_each_call,
]


def main() -> int:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    if sys.argv[1:] == ["without"]:
        print("losses", losses_of_training(torch))
        return 0
    if sys.argv[1:] not in (["default"], ["whole"]):
        sys.exit(__doc__)
    mode = sys.argv[1]
    arena = ferrule_torch.install(cap=CAP, record=RECORD, whole=mode == "whole")
    failures = 0
    # PyTorch sends no tensor of another allocator. check_run.py has `generate` on its own.
    for check in [*CHECKS, shared_tensors_stay_awake if mode == "default" else generate_works_with_a_static_cache]:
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
    print("losses", losses_of_training(torch))
    return failures


if __name__ == "__main__":
    sys.exit(main())
