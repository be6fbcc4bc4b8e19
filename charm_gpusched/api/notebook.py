"""Draws progress bars and a pool's GPUs in a Jupyter notebook, as plain HTML without widgets."""

import functools
import html
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..base.model.cluster import Cluster
from ..base.text import counted, format_duration, format_size, printable
from ..runs.views.allocations import HEADINGS, describe_jobs, job_rows
from ..scheduler.state.pace import Pace

_REFRESH_SECONDS = 0.25


def is_active() -> bool:
    """Return True if this process is a notebook's kernel."""
    return hasattr(_shell(), "kernel")


def _shell() -> Any:
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython and get_ipython()


class ProgressBar:
    """Shows the progress of all of a cell's calls of one function. Any thread may use it."""

    def __init__(self, name: str, workers: int) -> None:
        self.open_calls = 0
        self._name, self._workers = name, workers
        self._lock = threading.Lock()
        self._total: int | None = 0
        self._ended: Counter[str] = Counter()
        self._started = self._changed = time.monotonic()
        self._pace = Pace()

    def begin_call(self, tasks: int | None) -> None:
        with self._lock:
            self.open_calls += 1
            self._total = None if tasks is None or self._total is None else self._total + tasks

    def count(self, outcomes: Iterable[str]) -> None:
        """Count ended tasks, each as "done", "failed" or "cancelled"."""
        with self._lock:
            self._ended.update(outcomes)
            self._changed = time.monotonic()
            if (ended := self._ended.total()) >= self._workers:  # Each has loaded its model.
                self._pace.add_successes(0, self._changed, were_first=False, ended_before=ended)

    def end_task(self, outcome: str) -> None:
        """End a call of one task."""
        self.count([outcome])
        self.end_call()

    def end_call(self, never_sent: int = 0) -> None:
        with self._lock:
            self._ended["cancelled"] += never_sent
            self.open_calls -= 1

    def render(self) -> tuple[str, str]:
        """Return the bar as text and as HTML."""
        with self._lock:
            counts, total, is_open = self._ended.copy(), self._total, self.open_calls > 0
        ended, seconds = counts.total(), time.monotonic() if is_open else self._changed
        seconds -= self._started
        parts = [f"{counts['done']:,}" + ("" if total is None else f"/{total:,}") + " done"]
        parts += [f"{counts[how]:,} {how}" for how in ("failed", "cancelled") if counts[how]]
        parts.append(format_duration(seconds))
        rate = self._pace.rate(ended, self._started, time.monotonic())
        if is_open and total and rate and ended >= self._workers:
            parts.append(f"{format_duration((total - ended) / rate)} left")
        text = f"{printable(self._name)}: {', '.join(parts)}"
        # Without a value, a browser shows a bar of unknown length.
        value = f' value="{ended - counts["cancelled"]}" max="{total or ended or 1}"'
        bar = f"<progress{'' if is_open and total is None else value}></progress>"
        return text, f"<div>{bar} {html.escape(text)}</div>"


class _CellOutput:
    """Holds all of a cell's bars in one output, so that a loop of calls does not fill the page."""

    def __init__(self) -> None:
        self.bars: dict[str, ProgressBar] = {}
        self._handle: Any = None
        self._shown: dict[str, str] = {}

    def refresh(self) -> None:
        texts, markup = zip(*(bar.render() for bar in self.bars.values()), strict=True)
        bundle = {"text/plain": "\n".join(texts), "text/html": "".join(markup)}
        if self._handle is None:
            display = sys.modules["IPython.display"].display
            self._handle = display(bundle, raw=True, display_id=True)
        elif bundle != self._shown:
            self._handle.update(bundle, raw=True)
        self._shown = bundle


class _BarUpdater:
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
        """Send the last update while the cell still runs, as a front end may not listen later."""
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


_updater = functools.cache(_BarUpdater)


def begin_call(name: str, tasks: int | None, workers: int) -> ProgressBar:
    """Add a call to the current cell's bar for a function, and return that bar."""
    return _updater().begin_call(name, tasks, workers)


def describe_workers(cluster: Cluster) -> str:
    if not cluster.devices:
        return "no worker"
    kind = "GPU" if any(device.gpu for device in cluster.devices) else "CPU worker"
    hosts = [host.name for host in cluster.hosts if host.devices]
    where = ", ".join(hosts) if len(hosts) <= 4 else counted(len(hosts), "host")
    return printable(f"{counted(len(cluster.devices), kind)} on {where}")


def with_slurm_jobs(summary: str, status: Mapping[str, Any]) -> str:
    jobs = status.get("allocations")
    return f"{summary}; {describe_jobs(jobs)}" if jobs else summary


def pool_html(summary: str, status: Mapping[str, Any]) -> str:
    """Return a title, and tables of the SLURM jobs and the GPUs in a pool's status."""
    parts = [f"<b>charm_gpusched pool:</b> {html.escape(with_slurm_jobs(summary, status))}"]
    if jobs := status.get("allocations"):
        parts += [f"<p>{html.escape(jobs['note'])}</p>"] if jobs["note"] else []
        parts.append(_table(HEADINGS, job_rows(jobs)))
    headings = "Worker", "Model", "State", "Memory used", "Utilization", "Tasks"
    parts.append(_table(headings, [_gpu_cells(gpu) for gpu in status.get("gpus", ())]))
    return f"<div>{''.join(parts)}</div>"


def _gpu_cells(gpu: Mapping[str, Any]) -> list[str]:
    used, total, load = gpu["memory_used"], gpu["memory_total"], gpu["utilization"]
    state = gpu["state"] + (f" ({gpu['reason']})" if gpu["reason"] else "")
    memory = f"{format_size(used)} of {format_size(total)}" if used is not None and total else ""
    load = "" if load is None else f"{load}%"
    return [gpu["id"], gpu["name"], state, memory, load, " ".join(gpu["tasks"])]


def _table(headings: Sequence[str], rows: list[list[str]]) -> str:
    body = "".join(_row("td", row) for row in rows)
    return f"<table>{_row('th', headings)}{body}</table>" if rows else ""


def _row(tag: str, cells: Iterable[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"
