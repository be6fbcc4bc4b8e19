"""Merges and formats the metrics that tasks report."""

import math
from collections.abc import Mapping
from typing import Any

from ..text import printable

MOST_METRICS = 100


def merged(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two reports. Beyond `MOST_METRICS` names, the oldest are dropped."""
    metrics = {**earlier, **later}
    if (excess := len(metrics) - MOST_METRICS) > 0:
        for name in [name for name in earlier if name not in later][:excess]:
            del metrics[name]
    return metrics


def describe_metrics(row: Mapping[str, Any]) -> str:
    """Format the step and the metrics of a status row as one line."""
    parts = [] if row.get("step") is None else [f"step {row['step']}"]
    for name, value in row.get("metrics", {}).items():
        parts.append(f"{name}={value:.5g}" if isinstance(value, float) else f"{name}={value}")
    return printable(", ".join(parts))


def as_json(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Turn NaN and infinity into text, because JSON has neither."""
    return {
        name: str(value) if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in metrics.items()
    }
