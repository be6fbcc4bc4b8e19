"""What a pool shows in a Jupyter notebook: progress bars, and its GPUs. Plain HTML, no widgets."""

import functools
import html
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from ...base.errors import GpuSchedError
from ...base.text import counted, format_duration, format_size, printable
from .. import debugging
from .client import Client
from .options import name_of
from .results import FailedResult
from .work import Work

_REFRESH_SECONDS = 0.25


def is_active() -> bool:
    """Whether this process is a notebook's kernel."""
    return hasattr(_shell(), "kernel")


def _shell() -> Any:
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython and get_ipython()


class ProgressBar:
    """The progress of all of a cell's calls of one function. Any thread may report to it."""

    def __init__(self, name: str, workers: int) -> None:
        self.open_calls = 0
        self._name, self._workers = name, workers
        self._lock = threading.Lock()
        self._total: int | None = 0
        self._ended: Counter[str] = Counter()
        self._started = self._changed = time.monotonic()
        self._first_wave: tuple[float, int] | None = None
        """When each worker had ended a task, and so loaded its model, and how many had ended."""

    def begin_call(self, tasks: int | None) -> None:
        with self._lock:
            self.open_calls += 1
            self._total = None if tasks is None or self._total is None else self._total + tasks

    def count(self, results: Sequence[object]) -> None:
        with self._lock:
            self._ended.update(map(_ending, results))
            self._changed = time.monotonic()
            if self._first_wave is None and self._ended.total() >= self._workers:
                self._first_wave = self._changed, self._ended.total()

    def end_call(self, never_sent: int = 0) -> None:
        with self._lock:
            self._ended["cancelled"] += never_sent
            self.open_calls -= 1

    def show(self) -> tuple[str, str]:
        """As text and as HTML."""
        with self._lock:
            counts, total, is_open = self._ended.copy(), self._total, self.open_calls > 0
        ended, seconds = counts.total(), time.monotonic() if is_open else self._changed
        seconds -= self._started
        parts = [f"{counts['done']:,}" + ("" if total is None else f"/{total:,}") + " done"]
        parts += [f"{counts[how]:,} {how}" for how in ("failed", "cancelled") if counts[how]]
        parts.append(format_duration(seconds))
        since, uncounted = self._first_wave or (0, ended)
        if is_open and total and ended > uncounted:
            each = (time.monotonic() - since) / (ended - uncounted)
            parts.append(f"{format_duration(each * (total - ended))} left")
        text = f"{printable(self._name)}: {', '.join(parts)}"
        # Without a value, a browser shows a bar of unknown length.
        value = f' value="{ended - counts["cancelled"]}" max="{total or ended or 1}"'
        bar = f"<progress{'' if is_open and total is None else value}></progress>"
        return text, f"<div>{bar} {html.escape(text)}</div>"


def _ending(result: object) -> str:
    if not isinstance(result, FailedResult):
        return "done"
    return "cancelled" if result.is_cancellation else "failed"


class _CellOutput:
    """One output of a cell, which holds its bars. A loop of calls so does not fill the page."""

    def __init__(self) -> None:
        self.bars: dict[str, ProgressBar] = {}
        self._handle: Any = None
        self._shown: dict[str, str] = {}

    def refresh(self) -> None:
        texts, markup = zip(*(bar.show() for bar in self.bars.values()), strict=True)
        bundle = {"text/plain": "\n".join(texts), "text/html": "".join(markup)}
        if self._handle is None:
            display = sys.modules["IPython.display"].display
            self._handle = display(bundle, raw=True, display_id=True)
        elif bundle != self._shown:
            self._handle.update(bundle, raw=True)
        self._shown = bundle


class _Progress:
    """Keeps the bars of a kernel up to date, on a thread that lives while any of them moves."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._of_this_cell: _CellOutput | None = None
        self._moving: set[_CellOutput] = set()
        self._is_refreshing = False
        _shell().events.register("post_execute", self._end_cell)

    def begin_call(self, name: str, tasks: int | None, workers: int) -> ProgressBar:
        with self._lock:
            is_new = self._of_this_cell is None
            output = self._of_this_cell = self._of_this_cell or _CellOutput()
            bar = output.bars[name] = output.bars.get(name) or ProgressBar(name, workers)
            bar.begin_call(tasks)
            self._moving.add(output)
            if is_new:
                output.refresh()  # On the calling thread, by which the kernel knows the cell.
            if not self._is_refreshing:
                self._is_refreshing = True
                threading.Thread(target=self._run, name="gpusched-progress", daemon=True).start()
        return bar

    def _end_cell(self) -> None:
        """The last update is sent while the cell runs, as a front end may not listen later."""
        with self._lock:
            self._refresh()
            self._of_this_cell = None

    def _run(self) -> None:
        while True:
            time.sleep(_REFRESH_SECONDS)
            with self._lock:
                self._refresh()
                if not self._moving:
                    self._is_refreshing = False
                    return

    def _refresh(self) -> None:
        for output in list(self._moving):
            is_moving = any(bar.open_calls for bar in output.bars.values())
            output.refresh()
            if not is_moving:
                self._moving.remove(output)


_progress = functools.cache(_Progress)


def bar_for(work: Work, tasks: int | None) -> ProgressBar | None:
    """The bar of a call that begins now, if it is to have one. The call owes it `end_call`."""
    if not work.options.progress or not is_active():
        return None
    return _progress().begin_call(name_of(work.function), tasks, work.client.workers)


def summary(client: Client | None) -> str:
    if client is None:
        return "not running"
    cluster = client.welcome.cluster
    kind = "GPU" if any(device.gpu for device in cluster.devices) else "CPU worker"
    hosts = [host.name for host in cluster.hosts if host.devices]
    where = ", ".join(hosts) if len(hosts) <= 4 else counted(len(hosts), "host")
    mode = ", under debug" if debugging.is_on(client) else ""
    return printable(f"{counted(len(cluster.devices), kind)} on {where}{mode}")


def pool_html(client: Client | None) -> str:
    try:
        gpus = client.status()["gpus"] if client else []
    except GpuSchedError:
        client, gpus = None, []
    title = f"<b>charm_gpusched pool:</b> {html.escape(summary(client))}"
    if not gpus:
        return f"<div>{title}</div>"
    rows = [_row("th", ["Worker", "Model", "State", "Memory used", "Utilization", "Tasks"])]
    for gpu in gpus:
        used, total, load = gpu["memory_used"], gpu["memory_total"], gpu["utilization"]
        state = gpu["state"] + (f" ({gpu['reason']})" if gpu["reason"] else "")
        memory = (
            f"{format_size(used)} of {format_size(total)}" if used is not None and total else ""
        )
        load = "" if load is None else f"{load}%"
        rows.append(
            _row("td", [gpu["id"], gpu["name"], state, memory, load, " ".join(gpu["tasks"])])
        )
    return f"<div>{title}<table>{''.join(rows)}</table></div>"


def _row(tag: str, cells: Iterable[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"
