#!/usr/bin/env python3
"""Times `ferrule run`: a launch, a training step, sleep and wake, and taking turns.

usage: measure_run.py [sleep_and_wake] [take_turns] [launches] [training]

It needs an otherwise idle GPU, PyTorch, and `ferrule` and `static` in the current folder.
"""

import ctypes
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median

GIB = 1 << 30
HELD = 8
RUN = ["./ferrule", "run"]
SERVER = ["./static", "serve", str(HELD)]


def milliseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1e3


class Server:
    """A process that answers each line with a number."""

    def __init__(self, command: list[str]) -> None:
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def answer(self) -> float:
        assert self.process.stdout
        return float(self.process.stdout.readline())

    def ask(self) -> float:
        print(file=self.process.stdin, flush=True)
        return self.answer()

    def command(self, *words: str) -> float:
        return milliseconds(lambda: subprocess.run(["./ferrule", *words, str(self.process.pid)], check=True))

    def end(self) -> None:
        self.process.communicate()


@contextmanager
def serving(command: list[str]) -> Iterator[Server]:
    server = Server(command)
    try:
        server.answer()
        yield server
    finally:
        server.end()


def compare(what: str, plain: list[float], hooked: list[float]) -> None:
    without, under = median(plain), median(hooked)
    spread = f"from {min(plain):.4g} to {max(plain):.4g}, and {min(hooked):.4g} to {max(hooked):.4g}"
    print(f"{what}: {without:.4g} without, {under:.4g} under run: {under / without - 1:+.1%} ({spread})", flush=True)


def train() -> None:
    """A small model, whose step is bound by its launches."""
    import torch

    layer = torch.nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True)
    model, batch = torch.nn.TransformerEncoder(layer, 6).cuda(), torch.randn(8, 128, 512, device="cuda")
    weights = list(model.parameters())

    def step() -> None:
        model.zero_grad()
        model(batch).square().mean().backward()
        with torch.no_grad():
            torch._foreach_add_(weights, [weight.grad for weight in weights], alpha=-1e-3)
        torch.cuda.synchronize()

    while True:
        print(median(milliseconds(step) for _ in range(5)), flush=True)
        if not sys.stdin.readline():
            return


def in_turns(what: str, command: list[str], pairs: int, rounds: int) -> None:
    """Processes differ by more than the hook costs, so there are several of each, and they alternate."""
    servers = [Server([*prefix, *command]) for _ in range(pairs) for prefix in ([], [*RUN, "--cap=16GiB", "--"])]
    for server in servers:
        server.answer()
    times = [median(each) for each in zip(*[[it.ask() for it in servers] for _ in range(rounds)], strict=True)]
    for server in servers:
        server.process.terminate()
    for server in servers:
        server.end()
    compare(what, times[::2], times[1::2])


def drivers_checkpoint(pid: int) -> tuple[float, float]:
    driver, options = ctypes.CDLL("libcuda.so.1"), ctypes.create_string_buffer(64)

    def take(*steps: str) -> None:
        for step in steps:
            if code := driver[f"cuCheckpointProcess{step}"](pid, options):
                raise RuntimeError(f"{step} failed with {code}")

    driver.cuInit(0)
    return milliseconds(lambda: take("Lock", "Checkpoint")), milliseconds(lambda: take("Restore", "Unlock"))


def sleep_and_wake() -> None:
    with serving(["./static", "link", str(HELD)]) as link:
        down, up = link.ask(), link.ask()
    with serving([*RUN, "--", *SERVER]) as server:
        first = server.command("sleep"), server.command("wake")
        sleep, wake = map(
            median, zip(*[(server.command("sleep"), server.command("wake")) for _ in range(5)], strict=True)
        )
        print(f"sleep: {sleep:.0f} ms, {down / sleep:.0%} of the link ({down:.0f} ms); the first took {first[0]:.0f}")
        print(f"wake: {wake:.0f} ms, {up / wake:.0%} of the link ({up:.0f} ms)", flush=True)
        trips = [(server.command("sleep", "--release-context"), server.command("wake")) for _ in range(3)]
        server.ask()
    with serving(SERVER) as server:
        alone = drivers_checkpoint(server.process.pid)
    there, back = map(median, zip(*trips, strict=True))
    print(f"to nothing: {there:.0f} + {back:.0f} ms; the driver's checkpoint alone: {alone[0]:.0f} + {alone[1]:.0f} ms")
    print(f"that is {sum(alone) / (there + back):.1f} times as fast", flush=True)


def take_turns() -> None:
    command = [*RUN, "--sleep-after=1h", "--", *SERVER]
    with serving(["./static", "leave", str(HELD + 4)]), serving(command) as one, serving(command) as other:
        times = [server.ask() for _ in range(5) for server in (one, other)]
    print(f"taking turns: {median(times[2:]):.0f} ms from a request to its first kernel ({times})", flush=True)


def launches() -> None:
    for threads in (1, 8):
        in_turns(f"a launch on {threads} threads, in ns", ["./static", "launches", str(threads)], 8, 5)


def training() -> None:
    in_turns("a training step, in ms", [sys.executable, __file__, "train"], 4, 6)


def main() -> None:
    cases = {case.__name__: case for case in (sleep_and_wake, take_turns, launches, training)}
    for name in sys.argv[1:] or cases:
        (cases | {"train": train})[name]()


if __name__ == "__main__":
    main()
