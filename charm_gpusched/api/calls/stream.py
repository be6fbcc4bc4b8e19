"""The one stream of (index, result) through which every kind of call gets its results."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

from ...base.model.attempts import Place
from ..notebook import ProgressBar
from .results import Arrived, FailedResult, outcome_of

Subscriber = Callable[[Arrived, Place | None], None]
"""Takes the result of one task, and the place where it ran."""


class ResultStream:
    """Holds a call's results, in order of arrival, until they are taken.

    Use it under the client's lock. Its callbacks run under that lock too, on any thread.
    """

    def __init__(self, bar: ProgressBar | None, total: int | None) -> None:
        self.arrived: OrderedDict[int, Arrived] = OrderedDict()
        """The results that have no subscriber, by index. Readers remove what they take."""
        self.is_over = False
        self._subscribers: dict[int, Subscriber] = {}
        self._on_change: Callable[[], None] | None = None
        self._bar = bar
        self._missing = total or 0

    @property
    def has_subscribers(self) -> bool:
        return bool(self._subscribers)

    def subscribe(self, index: int, subscriber: Subscriber) -> None:
        """Have one result go to `subscriber`. Call this before its task is submitted."""
        self._subscribers[index] = subscriber

    def watch(self, on_change: Callable[[], None]) -> None:
        """Call `on_change` now and whenever the call has made progress, until it is over."""
        self._on_change = on_change
        self.notify()

    def notify(self) -> None:
        if on_change := self._on_change:
            if self.is_over:
                self._on_change = None  # A reference cycle would keep the reader's results alive.
            on_change()

    def put(self, indices: Sequence[int], results: Sequence[Arrived], place: Place | None) -> None:
        self._missing -= len(results)
        if self._bar:
            self._bar.count(map(outcome_of, results))
        for index, result in zip(indices, results, strict=True):
            if subscriber := self._subscribers.pop(index, None):
                subscriber(result, place)
            else:
                self.arrived[index] = result

    def end(self, never_sent: FailedResult) -> None:
        """Mark the stream as over. Subscribers that still wait get `never_sent`."""
        self.is_over = True
        indices = list(self._subscribers)
        self.put(indices, [never_sent] * len(indices), None)
        if self._bar:
            self._bar.end_call(max(self._missing, 0))
