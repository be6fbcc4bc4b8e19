"""The runner's end of the pipes and the socket that lead to its worker. See ../protocol.py."""

import os
import pickle
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

from ...base.framing import frame, read_frame
from ...base.model.attempts import Failure
from ...runs.trials.reports import CallbackAnswer, TaskReport
from ...values.blobs import file_holding, write_all
from ...values.serialize import Packed
from ..protocol import TICKET, FailureReply, OutputRead, RunnerDescriptors, RunnerStep


class WorkerLink:
    """Receives orders and sends replies. Any thread of a task may send one, as when it logs."""

    def __init__(self, descriptors: RunnerDescriptors, on_end: Callable[[], NoReturn]) -> None:
        """`on_end` is called when the worker will send no more orders."""
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        # An mpiexec has put pipes of its own there, through which output would arrive late.
        os.dup2(descriptors.stdout, 1)
        os.dup2(descriptors.stderr, 2)
        self._descriptors = descriptors
        self._on_end = on_end
        self._socket = socket.socket(fileno=descriptors.orders)
        self._orders = self._socket.makefile("rb")
        self._reading, self._writing = threading.RLock(), threading.RLock()
        self._held_orders: deque[object] = deque()
        """Orders that arrived while the runner waited for a certain one."""
        self._unused_ticket = b""
        self._unread_output = select.poll()
        for pipe in descriptors.stdout_reader, descriptors.stderr_reader:
            self._unread_output.register(pipe, select.POLLIN)

    def next_order(self) -> Any:
        with self._reading:
            return self._held_orders.popleft() if self._held_orders else self._read_order()

    def take_ticket(self, ticket: bytes) -> bool:
        """Return True if the batch's next task may start, and False if it has been taken back."""
        try:
            found = self._unused_ticket or os.read(self._descriptors.tickets, TICKET.size)
        except BlockingIOError:
            return False
        self._unused_ticket = b"" if found == ticket else found  # It may be a later batch's.
        return found == ticket

    def send(self, reply: object) -> None:
        data = frame(pickle.dumps(reply, 5))
        with self._writing:
            write_all(self._descriptors.replies, data)

    def ask(self, question: object, kind_of_answer: type) -> Any:
        """Send a reply, and wait for an order of this kind. Other orders are kept for later."""
        with self._reading:
            self.send(question)
            return self._wait_for(kind_of_answer)

    def end_step(self, reply: object) -> None:
        """Send the reply that ends a step, once the worker has read what that step has printed."""
        if self._unread_output.poll(0):
            self.ask(RunnerStep.OUTPUT_UNREAD, OutputRead)
        self.send(reply)

    def end_task(self, outcome: bytes | Packed | Failure, start: float, summary: object) -> None:
        end = time.time()
        if isinstance(outcome, bytes):
            self.end_step((outcome, start, end, summary))
        elif isinstance(outcome, Failure):
            self.end_step(FailureReply(outcome, start, end))
        elif (file := file_holding(outcome.parts)) is None:
            self.end_step((b"".join(outcome.parts), start, end, summary))
        else:
            socket.send_fds(self._socket, [b"."], [file])
            os.close(file)
            self.end_step((None, start, end, summary))

    def send_report(self, report: TaskReport) -> CallbackAnswer | None:
        """Send a task's report, and if that is a question for `on_report`, return the answer."""
        if report.question is None:
            self.send(report)
            return None
        with self._reading:
            answer: CallbackAnswer = self.ask(report, CallbackAnswer)
            while answer.question != report.question:  # An earlier wait may have been cut off.
                answer = self._wait_for(CallbackAnswer)
            return answer

    def _wait_for(self, kind: type) -> Any:
        while type(order := self._read_order()) is not kind:
            self._held_orders.append(order)
        return order

    def _read_order(self) -> Any:
        try:
            return pickle.loads(read_frame(self._orders))
        except EOFError:
            self._on_end()
