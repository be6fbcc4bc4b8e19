"""Keeps a top level that a runner repeats from emptying or removing what tasks have written.

The first run of the script or module has done its `open(path, "w")` or `rmtree(path)`. In a repeat
these seem to succeed, but spare whatever the repeat has not itself created.
"""

import builtins
import contextlib
import fcntl
import functools
import gc
import io
import os
import pathlib
import re
import subprocess
import threading
import time
from collections.abc import Iterator
from typing import IO, Any

_HARMLESS_RM = 'rm() { :; }; mkdir() { command mkdir -p "$@"; }; '
_stock_open = os.open
_repeats: dict[int, "_Repeat"] = {}
"""The repeats that are under way, by thread. Other threads may belong to a task."""
_patches, _patching = contextlib.ExitStack(), threading.Lock()


def is_under_way() -> bool:
    return threading.get_ident() in _repeats


@contextlib.contextmanager
def sparing_files() -> Iterator[None]:
    """Treat what this thread runs within the block as a repeat. Blocks must not be nested."""
    with _patching:
        if not _repeats:
            _patch()
        repeat = _repeats[threading.get_ident()] = _Repeat()
    try:
        yield
    finally:
        with _patching:
            del _repeats[threading.get_ident()]
            if not _repeats:
                _patches.close()
        repeat.finish()


def append_to_open_texts() -> None:
    """Have the text files that the top level has left open write after what runners add to them."""
    for stream in gc.get_objects():
        if type(stream) is io.TextIOWrapper and getattr(stream, "mode", "") in ("w", "wt", "w+"):
            with contextlib.suppress(OSError, ValueError):
                if stream.fileno() > 2:
                    flags = fcntl.fcntl(stream, fcntl.F_GETFL)
                    fcntl.fcntl(stream, fcntl.F_SETFL, flags | os.O_APPEND)


class _Repeat:
    """Stands between one repeat and the file system. Each method gets the function it replaces."""

    def __init__(self) -> None:
        self._began = time.time()
        self._created: set[str] = set()
        self._spared: set[str] = set()
        """The paths that the repeat believes it has removed."""
        self._decoys: list[tuple[IO[bytes], str, int]] = []
        """Temporary files that take the repeat's writes, each with the real path and its flags."""
        self._streams: list[IO[Any]] = []

    def open(self, stock: Any, file: Any, mode: str = "r", *more: Any, **named: Any) -> Any:
        if len(more) < 6 and not named.get("opener"):
            named["opener"] = lambda path, flags: self.open_descriptor(
                _stock_open, path, flags, 0o666, is_text="b" not in mode
            )
        decoys, stream = len(self._decoys), stock(file, mode, *more, **named)
        self._streams += [stream] * (len(self._decoys) > decoys)
        return stream

    def open_descriptor(
        self, stock: Any, path: Any, flags: int, *more: Any, is_text: bool = False, **named: Any
    ) -> Any:
        if flags & (os.O_WRONLY | os.O_RDWR):
            full = _resolved(path, named.get("dir_fd"))
            if not os.path.lexists(full):
                self._created.add(full)
            elif self._is_kept(full) and os.path.isfile(full):
                is_spared = _is_within(full, self._spared)
                if is_spared or flags & os.O_TRUNC:
                    flags &= ~(os.O_TRUNC | os.O_EXCL)
                    if is_text or flags & os.O_WRONLY:  # Others are mapped, or written in places.
                        import tempfile  # A runner would then seed `random` for every task.

                        decoy = tempfile.TemporaryFile()  # noqa: SIM115
                        self._decoys.append((decoy, full, flags))
                        return os.dup(decoy.fileno())
        return stock(path, flags, *more, **named)

    def remove(self, stock: Any, path: Any, *more: Any, **named: Any) -> None:
        if self._is_kept(full := _resolved(path, named.get("dir_fd"))):
            self._spared.add(full)
        else:
            stock(path, *more, **named)

    def create(self, stock: Any, path: Any, *more: Any, **named: Any) -> None:
        full = _resolved(path, named.get("dir_fd"))
        if not (os.path.lexists(full) and _is_within(full, self._spared)):
            stock(path, *more, **named)
            self._created.add(full)

    def link(self, stock: Any, src: Any, dst: Any, *more: Any, **named: Any) -> None:
        self.create(functools.partial(stock, src), dst, *more, **named)

    def rename(self, stock: Any, src: Any, dst: Any, **named: Any) -> None:
        old, new = _resolved(src, named.get("src_dir_fd")), _resolved(dst, named.get("dst_dir_fd"))
        # Native code may have written the file, as a download or a cache's entry.
        is_fresh = os.path.isfile(old) and os.path.getctime(old) > self._began - 0.01
        if self._is_kept(new) or (self._is_kept(old) and not is_fresh):
            with contextlib.suppress(OSError):
                self.remove(os.remove, old)
        else:
            stock(src, dst, **named)
            self._created.add(new)

    def system(self, stock: Any, command: Any) -> Any:
        return stock(self._without_rm(command))

    def popen(self, stock: Any, process: Any, args: Any, *more: Any, **named: Any) -> None:
        if named.get("shell"):
            args = self._without_rm(args)
        elif isinstance(args, list | tuple) and args and os.path.basename(args[0]) == "rm":
            self._spared.update(map(_resolved, args[1:]))
            args = ["true"]
        stock(process, args, *more, **named)

    def finish(self) -> None:
        """Point the decoys that are still open at the ends of the real files, for tasks to use."""
        for stream in self._streams:
            with contextlib.suppress(ValueError):
                stream.flush()
        for decoy, path, flags in self._decoys:
            with decoy:
                for descriptor in map(int, os.listdir("/proc/self/fd")):
                    with contextlib.suppress(OSError):
                        if os.path.sameopenfile(descriptor, decoy.fileno()):
                            is_inheritable = os.get_inheritable(descriptor)
                            real = _stock_open(path, flags | os.O_APPEND, 0o666)
                            if descriptor != decoy.fileno():
                                os.dup2(real, descriptor, is_inheritable)
                            os.close(real)

    def _is_kept(self, path: str) -> bool:
        is_kernels = path.startswith(("/proc/", "/sys/"))
        return os.path.lexists(path) and not is_kernels and not _is_within(path, self._created)

    def _without_rm(self, command: Any) -> Any:
        if not isinstance(command, str) or not re.search(r"\brm\s", command):
            return command
        self._spared.update(map(_resolved, re.findall(r"[^\s'\";&|*]+", command)))
        return _HARMLESS_RM + command


def _patch() -> None:
    guards: dict[str, Any] = {
        **dict.fromkeys(("remove", "unlink", "rmdir", "truncate"), _Repeat.remove),
        **dict.fromkeys(("rename", "replace"), _Repeat.rename),
        **dict.fromkeys(("link", "symlink"), _Repeat.link),
        "mkdir": _Repeat.create,
        "open": _Repeat.open_descriptor,
        "system": _Repeat.system,
    }
    by_function = {getattr(os, name): guard for name, guard in guards.items()}
    by_function[io.open] = _Repeat.open
    # Python 3.10's pathlib holds the functions itself.
    for holder in os, io, builtins, getattr(pathlib, "_normal_accessor", None):
        for name in guards:
            if guard := by_function.get(stock := getattr(holder, name, None)):
                _patches.callback(setattr, holder, name, stock)
                setattr(holder, name, functools.partial(_call, guard, stock))
    start = subprocess.Popen.__init__
    _patches.callback(setattr, subprocess.Popen, "__init__", start)
    subprocess.Popen.__init__ = lambda *a, **k: _call(_Repeat.popen, start, *a, **k)  # type: ignore[method-assign]


def _call(guard: Any, stock: Any, /, *arguments: Any, **named: Any) -> Any:
    """Call the guard only in a repeat: `from os import remove` keeps this function for good."""
    if repeat := _repeats.get(threading.get_ident()):
        return guard(repeat, stock, *arguments, **named)
    return stock(*arguments, **named)


def _resolved(path: Any, folder: int | None = None) -> str:
    """Return one spelling for each entry of a folder. A link at the end is not followed."""
    if isinstance(path, int):
        return os.path.realpath(f"/proc/self/fd/{path}")
    start = "" if folder is None else f"/proc/self/fd/{folder}"
    parent, name = os.path.split(os.path.join(start, os.fsdecode(path)).rstrip("/"))
    return os.path.join(os.path.realpath(parent), name)


def _is_within(path: str, paths: set[str]) -> bool:
    return path in paths or not paths.isdisjoint(map(str, pathlib.PurePath(path).parents))
