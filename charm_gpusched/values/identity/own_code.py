"""How this package's own classes and functions count when a call or an item holds one.

They count by a fixed name, so that neither moving nor editing them changes a fingerprint.

Releases 0.1.0 and 0.2.0 counted their code as well, as if it were the user's. To recognise the
checkpoints of those releases, former_code.json records what each definition added to a digest.
"""

import functools
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

PACKAGE = "charm_gpusched"
STORED_MODULES = {
    "CheckpointError": "core.errors",
    "ConfigError": "core.errors",
    "ControlError": "core.errors",
    "GpuSchedError": "core.errors",
    "SerializationError": "core.errors",
    "TaskCancelledError": "core.errors",
    "TaskCrashedError": "core.errors",
    "TaskTimeoutError": "core.errors",
    "UnschedulableError": "core.errors",
    "PlacementGroup": "core.resources",
    "Resources": "core.resources",
    "Context": "runner.context",
    "Report": "runner.reports",
    "_RunBatch": "api.joblib_backend",
}
"""The module in each class's name in checkpoint format 1, wherever the class lives now."""


class FormerCode(NamedTuple):
    """What one definition added to a digest in an earlier release."""

    encoding: bytes
    neighbours: list[bytes]
    """The encodings of the definitions that it named, however indirectly."""


def is_own(module: object) -> bool:
    """Return whether this is the name of one of this package's modules."""
    return str(module).partition(".")[0] == PACKAGE


def stored_name(definition: Any) -> str:
    """Return the name by which a checkpoint knows any class or function."""
    module, name = definition.__module__, definition.__qualname__
    if is_own(module):
        module = f"{PACKAGE}.{STORED_MODULES[name]}" if name in STORED_MODULES else PACKAGE
    return f"{module}.{name}"


@functools.cache
def former_releases() -> list[dict[str, FormerCode]]:
    """Return the definitions of each earlier release, once as installed and once as a checkout."""
    recorded = json.loads(Path(__file__).with_name("former_code.json").read_bytes())
    return [
        {
            name: FormerCode(bytes.fromhex(encoding), list(map(bytes.fromhex, neighbours)))
            for name, (encoding, *neighbours) in release.items()
        }
        for release in recorded.get(f"{sys.version_info.major}.{sys.version_info.minor}", [])
    ]
