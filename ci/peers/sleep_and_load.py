"""The peers of the benchmark's sleep and load cases. Each line is one sample: a case, a peer and its GB/s.

usage: sleep_and_load.py sleep SIZE_NAME BYTES TENSOR_BYTES
       sleep_and_load.py load CASE FILE [CASE FILE ...]

Each peer runs in a process of its own, with settings for a cached file. The defaults are far slower there.
"""

import importlib.util
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

if not importlib.util.find_spec("torch"):
    print("skipped: PyTorch is not installed", file=sys.stderr)
    sys.exit()

import torch

ROUNDS = 3
PAUSE_AFTER_FREE = 0.02
RANK, RANKS = 3, 8
DIMENSIONS = {"load_rows": 0, "load_columns": 1}

Tensors = dict[str, Any]
# The second argument is the dimension to cut, if any.
Load = Callable[[str, int | None], Tensors]


@contextmanager
def timed(case: str, peer: str, size: int) -> Iterator[None]:
    torch.cuda.synchronize()
    start = time.perf_counter()
    yield
    torch.cuda.synchronize()
    print(case, peer, size / (time.perf_counter() - start) / 1e9, flush=True)


def ranks_part(extent: int) -> slice:
    return slice(RANK * extent // RANKS, (RANK + 1) * extent // RANKS)


def copy_of_part(tensor: Any, dimension: int) -> Any:
    return tensor.chunk(RANKS, dimension)[RANK].clone(memory_format=torch.contiguous_format)


def instanttensor() -> Load:
    from instanttensor import Backend, safe_open

    def load(path: str, dimension: int | None) -> Tensors:
        """It cannot read a slice, so it streams each whole tensor through the device."""
        with safe_open(path, framework="pt", device=0, backend=Backend.MMAP, copy=dimension is None) as file:
            return {name: it if dimension is None else copy_of_part(it, dimension) for name, it in file.tensors()}

    return load


def fastsafetensors() -> Load:
    os.environ["FASTSAFETENSORS_ODIRECT"] = "0"
    from fastsafetensors import SafeTensorsFileLoader

    def load(path: str, dimension: int | None) -> Tensors:
        """One process reads the whole file, whatever it keeps."""
        loader = SafeTensorsFileLoader(None, "cuda:0", nogds=True)
        loader.add_filenames({0: [path]})
        buffer = loader.copy_files_to_device(max_copy_block_size=256 << 20)
        tensors = {name: buffer.get_tensor(name) for name in loader.get_keys()}
        buffer.close()
        loader.close()
        return {name: it if dimension is None else copy_of_part(it, dimension) for name, it in tensors.items()}

    return load


def safetensors() -> Load:
    from safetensors import safe_open

    if not hasattr(safe_open, "prefetch"):
        raise ImportError("its prefetch needs version 0.9")

    def load(path: str, dimension: int | None) -> Tensors:
        """Its prefetch reads rows alone, but not columns."""
        with safe_open(path, framework="pt", device=0) as file:
            plan = None
            if dimension == 0:
                plan = {name: ranks_part(file.get_slice(name).get_shape()[0]) for name in file.keys()}
            with file.prefetch(plan, threads=14) as arrivals:
                return {name: copy_of_part(it, 1) if dimension == 1 else it for name, it in arrivals}

    return load


def get_slice() -> Load:
    from safetensors import safe_open

    def load(path: str, dimension: int | None) -> Tensors:
        """The usual way to slice with safetensors, which maps the file and copies only the slice."""
        with safe_open(path, framework="pt", device=0) as file:
            stored = {name: file.get_slice(name) for name in file.keys()}
            if dimension == 0:
                return {name: it[ranks_part(it.get_shape()[0])] for name, it in stored.items()}
            return {name: it[:, ranks_part(it.get_shape()[1])] for name, it in stored.items()}

    return load


def check(tensors: Tensors) -> None:
    """Each byte of a tensor is the lowest of its index, which is its name."""
    last = max(tensors)
    if len(tensors) != int(last) + 1 or tensors[last].view(torch.uint8)[-1, -1].item() != int(last) % 256:
        raise RuntimeError("a tensor is wrong")


def time_loads(peer: Callable[[], Load], cases: list[tuple[str, str]]) -> None:
    load = peer()
    # The context, and the kernels that copy, are not the loader's cost.
    copy_of_part(torch.ones(RANKS, RANKS, dtype=torch.bfloat16, device="cuda"), 1)
    for case, path in cases:
        torch.cuda.empty_cache()
        time.sleep(PAUSE_AFTER_FREE)
        with timed(case, peer.__name__, os.path.getsize(path)) if case else nullcontext():
            tensors = load(path, DIMENSIONS.get(case.split("/")[0]))
        check(tensors)
        del tensors


def time_sleeps(name: str, size: int, each: int) -> None:
    from torch_memory_saver import torch_memory_saver as saver

    saver.hook_mode = "torch"
    kinds = {"mmap": [("sleep", "wake")], "pinned": [("sleep_kept_first", ""), ("sleep_kept", "wake_kept")]}
    for backend, rounds in kinds.items():
        with saver.region(tag=backend, enable_cpu_backup=True, cpu_backup_backend=backend):
            tensors = [torch.ones(each, dtype=torch.uint8, device="cuda") for _ in range(size // each)]
        saver.retain_cpu_backup = backend == "pinned"
        for sleep, wake in rounds:
            with timed(f"{sleep}/{name}", "torch_memory_saver", size):
                saver.pause(backend)
            with timed(f"{wake}/{name}", "torch_memory_saver", size) if wake else nullcontext():
                saver.resume(backend)
        if tensors[-1][-1].item() != 1:
            raise RuntimeError("the contents have changed")


def skip_if_absent(work: Callable[..., None], *arguments: object) -> None:
    try:
        work(*arguments)
    except ImportError as error:
        print(f"skipped a peer: {error}", file=sys.stderr)


def in_new_process(work: Callable[..., None], *arguments: object) -> bool:
    """Whether it succeeded. This process never uses CUDA, so it can fork."""
    process = multiprocessing.get_context("fork").Process(target=skip_if_absent, args=(work, *arguments))
    process.start()
    process.join()
    return process.exitcode == 0


def compare_loaders(cases: list[tuple[str, str]]) -> bool:
    first = [(case, path) for case, path in cases if case.startswith("load_first/")]
    later = [case for case in cases if case not in first]
    # A process has only one first load. One with no case's name is not reported.
    warm_up = first or [("", later[0][1])]
    plans = [warm_up + later * ROUNDS] + [first] * (ROUNDS - 1 if first else 0)
    runs = [(peer, plan) for plan in plans for peer in (instanttensor, fastsafetensors, safetensors)]
    if slices := [(case, path) for case, path in later if case.split("/")[0] in DIMENSIONS]:
        runs.append((get_slice, slices * ROUNDS))
    return all([in_new_process(time_loads, peer, plan) for peer, plan in runs])


def main() -> None:
    if sys.argv[1] == "sleep":
        succeeded = in_new_process(time_sleeps, sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
    else:
        succeeded = compare_loaders(list(zip(sys.argv[2::2], sys.argv[3::2], strict=True)))
    sys.exit(0 if succeeded else 1)


if __name__ == "__main__":
    main()
