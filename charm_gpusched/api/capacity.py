"""How much work a library must hand over to keep a pool full."""

from ..core.cluster import Cluster
from ..core.ledger import Ledger
from ..core.placement import place
from ..core.resources import Request

_MOST = 10_000


def tasks_at_once(cluster: Cluster, request: Request) -> int:
    """How many tasks with this request an idle pool could run together. At least one."""
    ledger, tasks = Ledger(cluster, at_best=True), 0
    while tasks < _MOST and (grants := place(ledger, request)):
        for grant in grants:
            ledger.take(grant)
        tasks += 1
    return max(tasks, 1)
