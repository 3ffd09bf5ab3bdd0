#!/usr/bin/env python3
"""Checks a candle Llama with the hook against the same without. It needs a GPU.

usage: check.py FOLDER, which has llama and llama-linked from ./build, libferrule_hook.so and ferrule
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

MIB = 1 << 20
# The cap has room for cuBLAS's own memory too.
WEIGHTS, CAP = 60 * MIB, 160 * MIB
PROMPTS = ["1 17 300 42 9", "1 2048 5", "1 7 7 7 1000 31 4000"]


@dataclass
class Served:
    """What one server did. Its stats are from when it was awake, and then asleep."""

    answers: list[list[int]] = field(default_factory=list)
    stats: list[dict[str, Any]] = field(default_factory=list)


def command(control: Path, line: str) -> str:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(control))
        connection.sendall(f"{line}\n".encode())
        status, _, rest = connection.makefile().readline().strip().partition(" ")
    if status != "ok":
        raise RuntimeError(f"{line}: {rest}")
    return rest


def serve(program: Path, variables: dict[str, str]) -> Served:
    """With a socket, it sleeps after each answer. Only the first sleep is ended by a command."""
    served, control = Served(), variables.get("FERRULE_CONTROL")
    pipe = subprocess.PIPE
    with subprocess.Popen([program], env=os.environ | variables, stdin=pipe, stdout=pipe, text=True) as server:
        assert server.stdin and server.stdout
        for index, prompt in enumerate(PROMPTS):
            print(prompt, file=server.stdin, flush=True)
            served.answers.append(json.loads(server.stdout.readline() or "[]"))
            if control:
                for line in ["stats", "sleep", "stats"] + ["wake"] * (index == 0):
                    served.stats += json.loads(command(Path(control), line) or "[]")
    if server.returncode:
        raise RuntimeError(f"{program.name} ended with {server.returncode}")
    return served


def same_tokens(plain: Served, hooked: Served, count: int) -> tuple[bool, str]:
    is_varied = all(len(set(answer)) > 8 for answer in plain.answers)
    holds = is_varied and hooked.answers[:count] == plain.answers[:count]
    return holds, f"{hooked.answers[count - 1][:6]} and {plain.answers[count - 1][:6]}"


def under_cap(hooked: Served) -> tuple[bool, str]:
    peak = hooked.stats[-1]["peak_reserved"]
    return WEIGHTS < peak <= CAP == hooked.stats[-1]["cap"], f"its peak is {peak // MIB} MiB"


def slept(plain: Served, hooked: Served) -> tuple[bool, str]:
    reserved = [stats["reserved"] // MIB for stats in hooked.stats]
    is_released = all(reserved[::2]) and not any(reserved[1::2])
    return is_released and same_tokens(plain, hooked, len(PROMPTS))[0], f"it held {reserved} MiB"


def drawn(ferrule: Path, record: Path) -> tuple[bool, str]:
    chart = record.with_suffix(".svg")
    arguments = [str(part) for part in (ferrule, "replay", record, "--json", "--passes=1", "--chart", chart)]
    report = json.loads(subprocess.run(arguments, check=True, stdout=subprocess.PIPE).stdout)
    sites = [holder["site"] for holder in report["holders"]]
    is_named = any("seeded_weights" in site and "src/lib.rs:" in site for site in sites)
    holds = is_named and WEIGHTS < report["peak_live"] <= CAP and 'id="live"' in chart.read_text()
    return holds, f"{report['ops']} steps; the most is held by {sites[:2]}"


def refused(program: Path, variables: dict[str, str]) -> tuple[bool, str]:
    ended = subprocess.run([program], env=os.environ | variables, input="", capture_output=True, text=True)
    is_explained = "CUDA_ERROR_OUT_OF_MEMORY" in ended.stderr and "its cap is reached" in ended.stderr
    return ended.returncode == 1 and is_explained, " ".join(ended.stderr.split())[:120]


def report(claim: str, check: Callable[[], tuple[bool, str]]) -> bool:
    try:
        holds, detail = check()
    except Exception as error:
        holds, detail = False, repr(error)
    print(f"{'PASS' if holds else 'FAIL'} candle, {claim} ({detail})", flush=True)
    return holds


def check_way(way: str, plain: Future[Served], hooked: Future[Served], ferrule: Path, record: Path) -> list[bool]:
    return [
        report(f"{way}: the same tokens", lambda: same_tokens(plain.result(), hooked.result(), 1)),
        report(f"{way}: under the cap", lambda: under_cap(hooked.result())),
        report(f"{way}: the same tokens after each sleep", lambda: slept(plain.result(), hooked.result())),
        report(f"{way}: ferrule replay draws its record", lambda: drawn(ferrule, record)),
    ]


def main() -> int:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    folder = Path(sys.argv[1]).resolve()
    preload = {"LD_PRELOAD": str(folder / "libferrule_hook.so")}
    ways = {"preloaded": ("llama", preload), "linked": ("llama-linked", {})}
    # Each spends most of its time compiling candle's PTX, so they run at once.
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as threads:
        plain, hooked = threads.submit(serve, folder / "llama", {}), {}
        for way, (program, variables) in ways.items():
            files = {"FERRULE_CONTROL": f"{scratch}/{way}.socket", "FERRULE_RECORD": f"{scratch}/{way}.pickle"}
            hooked[way] = threads.submit(serve, folder / program, variables | files | {"FERRULE_CAP": str(CAP)})
        tight = preload | {"FERRULE_CAP": "100MiB"}
        results = [report("past the cap: an ordinary error", lambda: refused(folder / "llama", tight))]
        for way in ways:
            results += check_way(way, plain, hooked[way], folder / "ferrule", Path(scratch, f"{way}.pickle"))
    return results.count(False)


if __name__ == "__main__":
    sys.exit(main())
