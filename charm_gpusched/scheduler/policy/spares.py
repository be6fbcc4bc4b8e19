"""When a runner is started ahead, so that no GPU waits for the imports of the next one.

That is for runners which will be replaced: the ranks of a group, and those near `maxtasksperchild`.
"""

from dataclasses import replace
from itertools import islice

from ...base.settings.fields import Settings
from ..messages import RunnerReady
from ..state.health import Health
from ..state.jobs import Jobs
from ..state.ledger import Ledger
from ..state.runner_records import Runner, Spare
from ..state.runners import Runners
from ..state.states import RunnerState
from ..state.tasks import Job


class Spares:
    """It keeps no state: it asks the owners to change theirs."""

    def __init__(
        self, jobs: Jobs, runners: Runners, health: Health, ledger: Ledger, settings: Settings
    ) -> None:
        self._jobs = jobs
        self._runners = runners
        self._health = health
        self._ledger = ledger
        self._settings = settings

    def on_ready(self, event: RunnerReady, now: float) -> None:
        runner = self._runners[event.runner]
        self._runners.note_ready(runner, event)
        self.start_if_due(runner, now)

    def start_if_due(self, runner: Runner, now: float) -> None:
        if not runner.queue or runner.has_successor or not _ends_soon(runner, runner.queue.job):
            return
        job, group = runner.queue.job, runner.group
        tasks_for_each = 1 if runner.gang else job.spec.maxtasksperchild or 1
        provided_for = len(self._runners.spares[job]) * tasks_for_each
        if (
            (not job.closed or len(runner.queue.tasks) > provided_for)
            and self._settings.spare_runners
            and not (job.setups.needs_cold_start or job.setups.failed_tries)
            and all(
                r.state is RunnerState.BUSY and r.ready and not r.ready.is_on_gpu for r in group
            )
            # A call without any runner would get these GPUs next.
            and all(other.active for other in islice(self._jobs.waiting, 1))
            and self._has_room(group, are_new=True)
        ):
            self._runners.start_spare(runner, now)

    def stop_unwanted(self, now: float) -> None:
        spares = self._runners.spares
        for spare in [spare for job in spares for spare in spares[job]]:
            if not self._may_be_used(spare, now) or not self._has_room(spare.runners):
                self._runners.interrupt(spare.runners[0], "it was not needed")

    def _may_be_used(self, spare: Spare, now: float) -> bool:
        job, follows = spare.job, spare.follows
        has_work = self._jobs.get(job.id) and (job.waiting or not job.closed)
        is_late = not follows.queue and now - follows.since >= self._settings.idle_timeout
        return bool(has_work) and not is_late

    def _has_room(self, runners: list[Runner], are_new: bool = False) -> bool:
        """Whether their GPUs take tasks, and their hosts have memory for them beside all else."""
        for runner in runners:
            host, account = runner.grant.host, self._ledger.hosts[runner.grant.host]
            spares = [r for r in self._runners.on_host(host) if r.state is RunnerState.SPARE]
            spares += [r for r in runners if are_new and r.grant.host == host]
            needed = sum(spare.ready.memory for spare in spares if spare.ready)
            # All spares are taken off the reading, as it may be older than their imports.
            real = account.health.memory
            real = real and replace(real, available=real.available - needed * are_new)
            if (
                needed > account.free_bytes
                or (real and real.short)
                or account.health.runner_limit is not None
                or not self._health.admits(runner.place.devices, runner.grant.gpu_bytes > 0)
            ):
                return False
        return True


def _ends_soon(runner: Runner, job: Job) -> bool:
    """Whether it may be replaced before another runner could start."""
    if runner.gang or job.spec.maxtasksperchild is None:
        return runner.gang is not None
    before_last = job.spec.maxtasksperchild - runner.tasks_run - 1
    if runner.ready is None or before_last <= 0:
        return before_last <= 0
    return job.task_seconds is not None and before_last * job.task_seconds <= runner.ready.seconds
