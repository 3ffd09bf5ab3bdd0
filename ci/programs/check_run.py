#!/usr/bin/env python3
"""Runs unchanged programs under `ferrule run --cap`, all at once, and sleeps each at random moments.

usage: check_run.py [--sleeps N] [--limit SECONDS] [NAME...]

It needs a GPU, and in the current folder `ferrule`, `static` and candle's `llama`. Each program must stay
under the cap, hold none of it asleep, and give the results that it gives without Ferrule.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

MIB = 1 << 20
CAP = 2048 * MIB
# Contexts, code, and the stacks of kernels.
MOST_BESIDE = 1536 * MIB
WORKLOADS = [sys.executable, str(Path(__file__).with_name("workloads.py"))]
ALLOCATORS = {"native": "", "expandable": "expandable_segments:True", "async": "backend:cudaMallocAsync"}


@dataclass
class Program:
    command: list[str]
    variables: dict[str, str] = field(default_factory=dict)
    # A server's request. The others work until their input ends, and then ask for too much.
    request: str | None = None
    # Managed memory and arrays.
    stays_awake: int = 0


PROGRAMS = {
    **{
        f"{workload}_{name}": Program([*WORKLOADS, workload], {"PYTORCH_CUDA_ALLOC_CONF": setting})
        for workload in ("torch_training", "torch_generate")
        for name, setting in ALLOCATORS.items()
    },
    "torch_ranks": Program([*WORKLOADS, "torch_ranks"]),
    "jax": Program([*WORKLOADS, "jax_training"]),
    "cupy": Program([*WORKLOADS, "cupy_solving"]),
    "static": Program(["./static"], stays_awake=8 * MIB),
    "candle": Program(["./llama"], request="1 17 300 42 9\n"),
}


def ferrule(*arguments: object) -> str:
    done = subprocess.run(["./ferrule", *map(str, arguments)], capture_output=True, text=True, timeout=70)
    if done.returncode:
        raise RuntimeError(f"ferrule {arguments}: {done.stderr}")
    return done.stdout


def device_of(pid: int) -> Any:
    return next(it for it in map(json.loads, ferrule("ps", "--json").splitlines()) if it["pid"] == pid)["devices"][0]


def without_ferrule(program: Program) -> str:
    variables = os.environ | program.variables | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    pipe = subprocess.PIPE
    with subprocess.Popen(
        program.command, env=variables, stdin=pipe, stdout=pipe, text=True, start_new_session=True
    ) as process:
        assert process.stdout
        print(program.request or "", end="", file=process.stdin, flush=True)
        first = process.stdout.readline().strip()
        os.killpg(process.pid, signal.SIGKILL)
    return first


def sleep_at_random(pid: int, program: Program, lines: list[str], sleeps: int, end: float) -> tuple[int, list[str]]:
    """Gives the count of sleeps after the first result, and what was wrong."""
    moments, done, faults = random.Random(pid), 0, []
    while done < sleeps and time.monotonic() < end:
        # Start-up, with its compiling and capturing, gets some too.
        is_under_load = bool(lines)
        time.sleep(moments.uniform(0, 0.03 if is_under_load else 1.5))
        looks = is_under_load and done % 50 == 10
        if looks and not 0 < (awake := device_of(pid))["memory"] + awake["driver"] <= CAP + MOST_BESIDE:
            faults.append(f"awake: {awake}")
        ferrule("sleep", pid)
        if looks:
            asleep = device_of(pid)
            print(f"{program.command[-1]} {program.variables}: {awake}, and then {asleep}", flush=True)
            if asleep["memory"] > program.stays_awake or asleep["driver"] > MOST_BESIDE or not asleep["asleep"]:
                faults.append(f"asleep: {asleep}")
        ferrule("wake", pid)
        done += is_under_load
    return done, faults


def check(name: str, sleeps: int, end: float, threads: ThreadPoolExecutor) -> bool:
    program, lines = PROGRAMS[name], list[str]()
    expected = threads.submit(without_ferrule, program)
    command = ["./ferrule", "run", "--cap", str(CAP), "--", *program.command]
    pipe = subprocess.PIPE
    process = subprocess.Popen(command, env=os.environ | program.variables, stdin=pipe, stdout=pipe, text=True)

    def converse() -> None:
        assert process.stdin and process.stdout
        while True:
            with suppress(ValueError, OSError):
                print(program.request or "", end="", file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                return
            lines.append(line.strip())

    reader = threading.Thread(target=converse, daemon=True)
    reader.start()
    try:
        time.sleep(1)
        done, faults = sleep_at_random(process.pid, program, lines, sleeps, end)
        print(f"{name}: {done} sleeps, with {end - time.monotonic():.0f} s to spare", flush=True)
        assert process.stdin
        process.stdin.close()
        if status := process.wait(30):
            faults.append(f"it ended with {status}")
        reader.join()
        if program.request is None and lines.pop() != "refused":
            faults.append("it was granted more than the cap")
        if set(lines) != {expected.result(15)}:
            faults.append(f"it gave {set(lines)}, not {expected.result()}")
        if done < sleeps:
            faults.append("the time ran out")
        detail = f"{done} sleeps in {len(lines)} rounds"
    except Exception as error:
        faults, detail = [repr(error)], f"after {len(lines)} rounds; status {process.poll()}"
        process.kill()
    print(f"{'FAIL' if faults else 'PASS'} run, {name}: {'; '.join([detail, *faults])}", flush=True)
    return not faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sleeps", type=int, default=100)
    parser.add_argument("--limit", type=float, default=240)
    parser.add_argument("names", nargs="*", default=list(PROGRAMS))
    options = parser.parse_args()
    end = time.monotonic() + options.limit
    with ThreadPoolExecutor(2 * len(options.names)) as threads:
        checks = [threads.submit(check, name, options.sleeps, end, threads) for name in options.names]
        return sum(not it.result() for it in checks)


if __name__ == "__main__":
    sys.exit(main())
