"""How much work a library must hand over to keep a pool full."""

from ...base.model.cluster import Cluster
from ...scheduler.placement.fitting import place
from ...scheduler.resources import Request
from ...scheduler.state.ledger import Ledger

_MOST = 10_000


def tasks_at_once(cluster: Cluster, request: Request) -> int:
    """How many tasks with this request an idle pool could run together. At least one."""
    ledger, tasks = Ledger(cluster, at_best=True), 0
    while tasks < _MOST and (grants := place(ledger, request)):
        for grant in grants:
            ledger.take(grant)
        tasks += 1
    return max(tasks, 1)
