"""The metrics that tasks report."""

import math
from collections.abc import Mapping
from typing import Any

from ..text import printable

MOST_METRICS = 100


def merged(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """A task that keeps making names up must not make its status grow for ever."""
    metrics = {**earlier, **later}
    if (excess := len(metrics) - MOST_METRICS) > 0:
        for name in [name for name in earlier if name not in later][:excess]:
            del metrics[name]
    return metrics


def describe_metrics(row: Mapping[str, Any]) -> str:
    """The step and the metrics of a row of the status."""
    parts = [] if row.get("step") is None else [f"step {row['step']}"]
    for name, value in row.get("metrics", {}).items():
        parts.append(f"{name}={value:.5g}" if isinstance(value, float) else f"{name}={value}")
    return printable(", ".join(parts))


def as_json(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN, and a loss often is one."""
    return {
        name: str(value) if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in metrics.items()
    }
