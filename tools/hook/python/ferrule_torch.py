"""A cap on PyTorch's GPU memory, sleep and wake, and a record. Import it before torch.

    import ferrule_torch
    import torch

    arena = ferrule_torch.install(cap="40GiB")
    with arena.tag("cache"):
        cache = torch.zeros(1 << 30, device="cuda")
    arena.sleep(discard=["cache"])
    arena.wake()

See docs/pytorch.md.
"""

from __future__ import annotations

import ctypes
import gc
import json
import os
import shutil
import subprocess
import sysconfig
import threading
import traceback
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

__all__ = ["Arena", "Stats", "install"]

_LIBRARY = "libferrule_hook.so"
_REPLY_BYTES = 1 << 14
_PLANNER = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p)
_WHOLE_ALLOCATOR_HOOKS = {
    "set_record_stream_fn": "ferrule_torch_record_stream",
    "set_reset_fn": "ferrule_torch_empty_cache",
    "set_begin_allocate_to_pool": "ferrule_torch_begin_capture",
    "set_end_allocate_to_pool_fn": "ferrule_torch_end_capture",
    "set_release_pool": "ferrule_torch_release_pool",
}


def _is_loaded(library: str) -> bool:
    try:
        ctypes.CDLL(library, mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def _find_library() -> str:
    """The one beside this file, or that of the `ferrule` command, or one on the loader's path."""
    beside = Path(__file__).with_name(_LIBRARY)
    if beside.exists():
        return str(beside)
    # Where pip puts the command: with --target, as usual, and with --user.
    folders = [
        str(beside.parent.with_name("bin")),
        sysconfig.get_path("scripts"),
        sysconfig.get_path("scripts", "posix_user"),
    ]
    command = shutil.which("ferrule", path=os.pathsep.join([*folders, *os.get_exec_path()]))
    if command is None:
        return _LIBRARY
    return os.fsdecode(subprocess.run([command, "hook-path"], stdout=subprocess.PIPE).stdout.rstrip()) or _LIBRARY


def _load(library: str | os.PathLike[str] | None) -> ctypes.CDLL:
    """The hook, which must be there before the driver is if it is to see every call."""
    hook = ctypes.CDLL(None)
    if not hasattr(hook, "ferrule_torch_attach"):
        if _is_loaded("libcuda.so.1"):
            raise RuntimeError(
                "ferrule: the CUDA driver has been loaded already; import ferrule_torch before torch, "
                "or start the program with `ferrule run`"
            )
        hook = ctypes.CDLL(os.fspath(library or _find_library()))
    hook.ferrule_torch_attach()
    return hook


_hook: ctypes.CDLL | None
try:
    _hook = _load(None)
except (OSError, RuntimeError):
    # `install` tries again, with its `library`, and raises.
    _hook = None


def _torch() -> Any:
    """It is imported late, since that loads the driver."""
    import torch

    return torch


@dataclass(frozen=True)
class Stats:
    """The process's memory on one device, in bytes. On PyTorch's own allocator, `live` counts its cache."""

    live: int = 0
    peak_live: int = 0
    reserved: int = 0
    peak_reserved: int = 0
    asleep: bool = False


def install(
    *,
    cap: int | str | None = None,
    record: str | os.PathLike[str] | None = None,
    whole: bool = False,
    library: str | os.PathLike[str] | None = None,
) -> Arena:
    """Starts the hook, once in a process.

    `cap` is the most memory on each device, as bytes or as text like "8GiB". `record` is a file for
    `ferrule replay`, written at exit. Both default to FERRULE_CAP and FERRULE_RECORD.

    With `whole`, Ferrule's arena takes the place of PyTorch's allocator, which must happen before
    PyTorch first uses CUDA. `library` is the hook's path, if the import did not find it.
    """
    global _hook
    _hook = _hook or _load(library)
    if whole and _torch().cuda.is_initialized():
        raise RuntimeError("install(whole=True) must come before PyTorch first uses CUDA")
    arena = _WholeArena(_hook) if whole else Arena(_hook)
    cap_text = None if cap is None else str(cap).encode()
    _call(_hook.ferrule_torch_start, cap_text, None if record is None else os.fsencode(record), arena._planner)
    arena._start()
    # Tensors outlive this module at exit, and PyTorch then still calls the allocator and its pools.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(arena))
    return arena


def _call(function: Any, *arguments: object) -> str:
    reply = ctypes.create_string_buffer(_REPLY_BYTES)
    failed = function(*arguments, reply, ctypes.c_size_t(_REPLY_BYTES))
    text = reply.value.decode(errors="replace").partition(" ")[2]
    if failed:
        raise RuntimeError(f"ferrule: {text}")
    return text


def _checked(tag: str) -> str:
    """The hook checks the rest. These would make it several tags, or none."""
    if tag.split() != [tag] or "," in tag or "\0" in tag:
        raise ValueError(f"{tag!r} is no tag: one has up to 64 letters, digits, dots, dashes and underscores")
    return tag


def _module_state() -> Iterator[Any]:
    """The tensors that modules hold apart from their parameters. A state dict lacks some of them."""
    torch = _torch()
    for found in gc.get_objects():
        # `isinstance` would ask proxies for their class, and some of those raise.
        if issubclass(type(found), torch.nn.Module):
            attributes = vars(found)
            for tensor in [*attributes.get("_buffers", {}).values(), *attributes.values()]:
                if type(tensor) is torch.Tensor and tensor.is_cuda and tensor.layout == torch.strided:
                    yield tensor


class Arena:
    """The process's GPU memory, from `install`."""

    def __init__(self, hook: ctypes.CDLL) -> None:
        self._hook = hook
        self._planner = _PLANNER(self._plan)
        self._has_untagged_scopes = False
        self._lock = threading.RLock()
        self._tag_of_pool: dict[tuple[int, int], str] = {}
        # Dropping a pool is not safe while any thread allocates to one, so all go with the last scope.
        self._open_scopes = 0
        self._pools: list[Any] = []

    def _start(self) -> None:
        pass

    def _command(self, line: str) -> str:
        return _call(self._hook.ferrule_hook_command, line.encode())

    def _has_segments(self) -> bool:
        """Whether PyTorch divides large allocations, which the hook cannot see into."""
        return bool(_torch().cuda.get_allocator_backend() == "native")

    @contextmanager
    def use(self, device: int | None = None) -> Iterator[None]:
        """Every tensor is under the cap and sleeps, so this only narrows what `discard=True` loses."""
        self._has_untagged_scopes = True
        yield

    @contextmanager
    def tag(self, name: str, device: int | None = None) -> Iterator[None]:
        """Tags the tensors that this thread makes on `device`, or the current one, for `sleep`."""
        outer = self._command(f"tag-ordered {_checked(name)}")
        try:
            with self._own_segments(name, device) if self._has_segments() else ExitStack():
                yield
        finally:
            self._command(f"tag-ordered {outer}")

    @contextmanager
    def _own_segments(self, name: str, device: int | None) -> Iterator[None]:
        torch = _torch()
        with self._lock, torch.cuda.device(device):
            torch.cuda.init()
            self._pools.append(torch.cuda.MemPool())
            self._tag_of_pool[tuple(self._pools[-1].id)] = name
            routing = ExitStack()
            routing.enter_context(torch.cuda.use_mem_pool(self._pools[-1], device))
            self._open_scopes += 1
        try:
            yield
        finally:
            with self._lock:
                routing.close()
                self._open_scopes -= 1
                if not self._open_scopes and not torch.cuda.is_current_stream_capturing():
                    self._pools.clear()

    @contextmanager
    def graph(self, graph: Any, **options: Any) -> Iterator[None]:
        """The same as `torch.cuda.graph`."""
        with _torch().cuda.graph(graph, **options):
            yield

    def empty_cache(self) -> None:
        """Gives back what no tensor or graph holds, and the host memory of earlier sleeps."""
        _torch().cuda.empty_cache()
        self._command("trim")

    def sleep(self, *, discard: bool | str | Iterable[str] = False, release_context: bool = False) -> None:
        """Gives the memory back, and keeps its contents on the host. The next work wakes it.

        `discard` names the tags whose contents are lost instead, or is True for all tensors. Only
        `wake` ends such a sleep. The buffers of modules are saved in any case.
        """
        words = ["sleep", *["release-context"] * release_context]
        if discard is True:
            words.append("discard")
        elif tags := [discard] if isinstance(discard, str) else list(discard or []):
            words.append("discard=" + ",".join(map(_checked, tags)))
        self._command(" ".join(words))

    def _plan(self, tags: bytes | None) -> int:
        """The hook calls it before each discard, whoever has asked for that."""
        try:
            for address, size in self._segments(None if tags is None else tags.decode().split(",")):
                self._hook.ferrule_torch_plan(ctypes.c_uint64(address), ctypes.c_size_t(size), False)
            for storage in (tensor.untyped_storage() for tensor in _module_state()):
                self._hook.ferrule_torch_plan(
                    ctypes.c_uint64(storage.data_ptr()), ctypes.c_size_t(storage.nbytes()), True
                )
        except BaseException:
            traceback.print_exc()
            return 1
        return 0

    def _segments(self, tags: list[str] | None) -> Iterator[tuple[int, int]]:
        """Those to discard. A program that calls `use` relies on the other tensors, which share them."""
        torch = _torch()
        if torch.cuda.is_initialized() and self._has_segments():
            for segment in torch.cuda.memory_snapshot():
                tag = self._tag_of_pool.get(tuple(segment["segment_pool_id"]))
                if tag in tags if tags is not None else tag is not None or not self._has_untagged_scopes:
                    yield segment["address"], segment["total_size"]

    def wake(self) -> None:
        """Puts memory back at the same addresses. If the device is too full, try again later."""
        self._command("wake")

    def _figures(self, device: int | None) -> dict[str, Any]:
        ordinal = _torch().cuda.current_device() if device is None else device
        return next((found for found in json.loads(self._command("stats")) if found["device"] == ordinal), {})

    def stats(self, device: int | None = None) -> Stats:
        """The figures of `device`, or of the current one."""
        figures = self._figures(device)
        return Stats(**{name: figures[name] for name in Stats.__dataclass_fields__ if name in figures})

    def write_record(self) -> None:
        """Writes the record now, as happens anyway at exit."""
        self._command("record")


class _WholeArena(Arena):
    def _start(self) -> None:
        torch = _torch()
        self._allocator = torch._C._cuda_customAllocator(
            *map(self._address, ["ferrule_torch_alloc", "ferrule_torch_free"])
        )
        for setter, name in _WHOLE_ALLOCATOR_HOOKS.items():
            getattr(self._allocator, setter)(self._address(name))
        torch._C._cuda_changeCurrentAllocator(self._allocator)
        # These have no hook, and would raise. Libraries call them in passing.
        vars(torch._C).update(
            _cuda_memoryStats=self._memory_stats,
            _cuda_resetPeakMemoryStats=lambda device: self._command("reset-peaks"),
            _cuda_resetAccumulatedMemoryStats=lambda device: None,
        )
        # Graph trees have no hook either, and the compiler's older graphs repeat the changes that a
        # function makes to its inputs. So it captures no size at all.
        from torch._inductor import config

        config.triton.cudagraph_capture_sizes = ()

    def _address(self, function: str) -> int | None:
        return ctypes.cast(self._hook[function], ctypes.c_void_p).value

    def _has_segments(self) -> bool:
        return False

    def _memory_stats(self, device: int) -> dict[str, Any]:
        figures = self._figures(device)
        live = {"all": {"current": figures.get("ordered", 0), "peak": figures.get("peak_ordered", 0)}}
        reserved = {"all": {"current": figures.get("reserved", 0), "peak": figures.get("peak_reserved", 0)}}
        return {"allocated_bytes": live, "active_bytes": live, "reserved_bytes": reserved}
