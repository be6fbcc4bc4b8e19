"""What the PEs are told about the plain program that has started them."""

import json
from dataclasses import dataclass
from typing import Any, ClassVar

RUN_OPTIONS = "_CHARM_GPUSCHED_RUN_OPTIONS"
"""From `charm-gpusched run` to a plain script, as JSON: the hosts that its command line named."""


@dataclass(frozen=True)
class Caller:
    VARIABLE: ClassVar[str] = "_CHARM_GPUSCHED_CALLER"

    socket_path: str
    argv: list[str]
    settings: dict[str, Any]

    def encode(self) -> str:
        return json.dumps(vars(self), default=str)

    @classmethod
    def decode(cls, text: str) -> "Caller":
        return cls(**json.loads(text))
