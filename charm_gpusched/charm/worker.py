"""The worker in a PE, which supervises the runners that it is given and watches its GPU."""

import errno
import math
import os
import pickle
import socket
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import get_args

from charm4py import charm

from ..api.connection import FromTask
from ..base.clock import TICK_SECONDS, RunningClock
from ..base.errors import ConfigError, GpuSchedError
from ..base.loop import Loop
from ..base.model.attempts import Cause, RunnerSpec
from ..base.model.readings import GpuReading
from ..base.processes import environment
from ..base.program.script import Script
from ..caller_state.mirror import FromRunner
from ..hosts import gpu_locks, usage
from ..scheduler import messages as m
from ..values.blobs import Blob, BlobId, Buffer
from ..values.serialize import Parcel, Payload
from ..values.transfer.storage import Local, Storage
from ..worker import failures, protocol
from ..worker.gpu_holds import GpuHolds
from ..worker.gpu_monitor import GpuMonitor
from ..worker.handle import RunnerHandle
from .internals.runtime import Runtime
from .liveness.watchdog import Condemn
from .messages import Bind, Bound, caller_pe
from .pe_runner import PeRunner, PeRunnerState
from .router import SCHEDULER_PE, Router

_NO_ROOM = errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM
_MESSAGE_WINDOW = 256 << 10
"""Bytes of output and log records after which a runner waits until its caller has caught up."""


class Worker:
    """Passes the scheduler's commands to its runners, and provides their `WorkerServices`."""

    def __init__(
        self,
        loop: Loop,
        router: Router,
        runtime: Runtime,
        storage: Storage,
        bind: Bind,
        script: Script | None,
        address: str | None,
    ) -> None:
        self.loop, self.pe, self.pes, self.script = loop, router.pe, charm.numPes(), script
        self.clock = RunningClock(longest_gap=0.5)
        loop.every(TICK_SECONDS, self.clock.now)
        self.label_output = bind.settings.label_output
        self.host_timeout = timeout = bind.settings.host_timeout
        self.address = address or socket.gethostname()
        self._router = router
        self._runtime = runtime
        self._storage = storage
        self._device = device = next((d for d in bind.host.devices if d.pe == self.pe), None)
        self._runners: dict[int, RunnerHandle | PeRunner] = {}
        self._pe_runner_state = PeRunnerState()
        self._gpu_holds = GpuHolds()
        self._message_bytes = 0
        """What has been sent to callers since a runner last had to wait, over all runners."""
        self._shared_in_runners: set[BlobId] = set()
        self._monitor: GpuMonitor | None = None
        storage.on_freed = self._on_freed
        router.on(dict.fromkeys(get_args(m.RunnerCommand), self._on_command))
        if device and (gpu := device.gpu):
            os.environ.update(environment.binding((device.cuda_names[gpu.uuid],)))
            read = partial(usage.read_gpu, gpu, bind.pids, bind.caller_pid)
            why = f"the GPU driver has not answered for {timeout:g} s (host_timeout)"
            on_stuck = partial(self.give_up, why)
            self._monitor = GpuMonitor(loop, device.id, read, self._send, timeout, on_stuck)
        elif bind.host.devices and bind.host.devices[0].gpu:
            os.environ.update(environment.binding(()))  # A surplus PE keeps off the others' GPUs.

    def report_bound(self) -> None:
        """Say that this PE is ready, but only after its first reading: the GPU may be taken."""
        report = partial(self._router.send, self._router.leader, Bound())
        if self._monitor:
            self._monitor.after_reading(report, math.inf)
        else:
            report()

    def tell_scheduler(self, event: object) -> None:
        """Send an event to the scheduler, in order, and for a failure after a new GPU reading."""
        if isinstance(event, m.RunnerExited | m.NoRoomForRunner):
            self._runners.pop(event.runner, None)
            self._gpu_holds.release(event.runner)
            if not any(isinstance(runner, PeRunner) for runner in self._runners.values()):
                self._runtime.call_on_main(self._pe_runner_state.mirror.globals.drop_setup)
        if self._monitor:
            self._monitor.after_reading(partial(self._send, event), _patience_for_reading(event))
        else:
            self._send(event)

    def give_up(self, reason: str) -> None:
        self._router.send(self._router.leader, Condemn([self.pe], reason))

    def tell_caller(self, job: int, content: object) -> None:
        self._router.send(caller_pe(job), FromTask(job, content))

    def send_messages(self, job: int, runner: int, messages: Sequence[object]) -> bool:
        pickles = [pickle.dumps(message) for message in messages]
        self._message_bytes += sum(map(len, pickles))
        if must_wait := self._message_bytes >= _MESSAGE_WINDOW:
            self._message_bytes = 0
        self.tell_caller(job, FromRunner(pickles, runner if must_wait else None))
        return must_wait

    def keep(self, content: int | Sequence[Buffer]) -> Blob:
        return self._storage.keep(content)

    def localize(
        self,
        payloads: list[Payload],
        then: Callable[[list[Payload]], None],
        is_private: bool = False,
    ) -> None:
        parcels = [payload for payload in payloads if isinstance(payload, Parcel)]
        shared = [data for parcel in parcels for _, data in parcel.shared if isinstance(data, Blob)]
        self._shared_in_runners.update(blob.id for blob in shared)

        def substitute(found: dict[BlobId, Local]) -> None:
            def local(parcel: Parcel) -> Parcel:
                body = found[parcel.body.id] if isinstance(parcel.body, Blob) else parcel.body
                values = tuple((name, found[name]) for name, _ in parcel.shared)
                return parcel._replace(body=body, shared=values)

            then([p if isinstance(p, bytes) else local(p) for p in payloads] if found else payloads)

        bodies = [parcel.body for parcel in parcels if isinstance(parcel.body, Blob)]
        private, shared = (bodies, shared) if is_private else ([], bodies + shared)
        self._storage.localize_all(private, shared, substitute)

    def _on_command(self, command: m.RunnerCommand) -> None:
        if isinstance(command, m.StartRunner):
            self._start(*command)
        elif runner := self._runners.get(command.runner):  # It may have exited meanwhile.
            if isinstance(command, m.ActivateSpare) and isinstance(runner, RunnerHandle):
                try:
                    self._gpu_holds.acquire(command.runner, runner.spec)
                except gpu_locks.GpuTakenError:
                    command = m.StopRunner(command.runner, kill=True)  # Another run was quicker.
            runner.execute(command)

    def _start(self, runner: int, spec: RunnerSpec, is_spare: bool) -> None:
        now = time.time()
        try:
            if not is_spare:
                self._gpu_holds.acquire(runner, spec)
            if not spec.isolate:
                self._runners[runner] = self._new_pe_runner(runner, spec)
                return
            self._runners[runner] = RunnerHandle(self, runner, spec, is_spare)
        except gpu_locks.GpuTakenError:
            # Another run was quicker. The reading that follows the exit keeps tasks away.
            self.tell_scheduler(m.RunnerExited(runner))
            for device in spec.place.devices:
                self.tell_scheduler(m.GpuObserved(device, GpuReading(other_run=True)))
        except (OSError, GpuSchedError) as error:
            failure = failures.from_exception(error, Cause.SETUP, "no runner could be started: ")
            if isinstance(error, OSError) and error.errno in _NO_ROOM:
                self.tell_scheduler(m.NoRoomForRunner(runner, failure))
            else:
                self.tell_scheduler(m.RunnerExited(runner, None, failure, now, now))

    def _new_pe_runner(self, runner: int, spec: RunnerSpec) -> PeRunner:
        if self._device and self._device.cuda_initialised:
            raise ConfigError(
                f"CUDA was initialised in PE {self.pe} before it was bound to its GPU, so a task "
                "with isolate=False or @coro would get the wrong one. Touch CUDA only inside "
                "tasks, or drop isolate=False and @coro."
            )
        return PeRunner(self, self._runtime, self._pe_runner_state, runner, spec)

    def _on_freed(self, blob: BlobId) -> None:
        if blob in self._shared_in_runners:
            self._shared_in_runners.remove(blob)
            self._send_to_all(protocol.ForgetShared(blob))
            self._runtime.call_on_main(lambda: self._pe_runner_state.mirror.globals.forget(blob))

    def _send_to_all(self, order: object) -> None:
        for runner in self._runners.values():
            runner.send_order(order)

    def _send(self, event: object) -> None:
        self._router.send(SCHEDULER_PE, event)


def _patience_for_reading(event: object) -> float:
    """Return for how many seconds an event may wait for a new reading of the GPU."""
    if not isinstance(event, m.TaskFailed | m.RunnerExited) or event.failure is None:
        return 0
    # The scheduler judges a failure by the state of the GPU at that moment.
    is_routine = isinstance(event, m.TaskFailed) and not event.failure.cause.spoils_runner
    return 0.2 if is_routine else 2
