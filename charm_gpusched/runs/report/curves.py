"""Turns trials' reports into lines for the page: one for each trial and metric."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ..records.trials import StoredPoint, Trial

_MOST_POINTS = 400_000
_POINTS_IN_A_LINE = 20, 1000
_NOT_FINITE = "nan", "inf", "-inf"

Line = list[tuple[float, float | None]]
"""Pairs of x and y. Where y was not finite it is None, and the line has a gap."""


def curves_of(trials: Mapping[str, Trial]) -> list[dict[str, Any]]:
    """Return a chart for each numeric metric: its name, what x means, and the lines by task."""
    points: defaultdict[str, defaultdict[str, list[StoredPoint]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for task, trial in trials.items():
        for point in trial.points:
            for name, value in point.metrics.items():
                if type(value) in (int, float) or value in _NOT_FINITE:
                    points[name][task].append(point)
    least, most = _POINTS_IN_A_LINE
    most = max(least, min(most, _MOST_POINTS // max(1, sum(map(len, points.values())))))
    curves = []
    for name, by_task in points.items():
        by_step = any(_has_step(point) for own in by_task.values() for point in own)
        lines = {task: _thinned(_line(own, name, by_step), most) for task, own in by_task.items()}
        curves.append({"metric": name, "byStep": by_step, "lines": lines})
    return curves


def _has_step(point: StoredPoint) -> bool:
    return isinstance(point.step, int | float)


def _line(points: list[StoredPoint], metric: str, by_step: bool) -> Line:
    """Return the line of a task's lowest rank. Without steps, x is the time in its attempt."""
    rank = min(point.rank for point in points)
    line: Line = []
    first, x = None, 0.0
    for point in (point for point in points if point.rank == rank):
        if is_new_attempt := first is None or point.attempt != first.attempt:
            first, x = point, 0
        assert first is not None
        if not by_step:
            x = round(point.time - first.time, 3)
        elif _has_step(point):
            x = point.step or 0
        if is_new_attempt:  # It may have resumed, and replaces only what it does again.
            line = [earlier for earlier in line if earlier[0] < x]
        value = point.metrics[metric]
        line.append((x, None if isinstance(value, str) else value))
    return line


def _thinned(line: Line, most: int) -> Line:
    """Keep the ends, and each stretch's lowest and highest point, so that no spike is lost."""
    if len(line) <= most:
        return line
    heights = [math.inf if y is None else y for _, y in line]
    stride, kept = math.ceil(2 * len(line) / (most - 2)), {0, len(line) - 1}
    for start in range(0, len(line), stride):
        stretch = range(start, min(start + stride, len(line)))
        kept |= {pick(stretch, key=heights.__getitem__) for pick in (min, max)}
    return [line[position] for position in sorted(kept)]
