"""What `report` takes, and how a worker passes reports and output on."""

import numpy as np
import pytest

from charm_gpusched import ConfigError, GpuSchedError
from charm_gpusched.base.model.attempts import Point
from charm_gpusched.runs.trials.context import Context
from charm_gpusched.runs.trials.reports import Reporter, TaskReport
from charm_gpusched.worker.report_batcher import BATCH_SECONDS, KEPT_ONE_BY_ONE, ReportBatcher


def reported(step=None, **metrics):
    sent = []
    Reporter(sent.append).report((1, 0, 0), step, metrics)
    return sent[0].point


def test_numpys_scalars_become_pythons():
    point = reported(np.int8(3), loss=np.float16(0.5), one=np.array([2]), best=np.True_)
    assert repr([point.step, *point.metrics.values()]) == "[3, 0.5, 2, True]"


def test_texts_and_none_are_metrics_too():
    metrics = reported(phase=np.str_("x" * 999), best=None).metrics
    assert metrics == {"phase": "x" * 200, "best": None} and type(metrics["phase"]) is str


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"step": "one"}, "give a number"),
        ({"step": float("nan")}, "give a number"),
        ({"step": {"loss": 1}}, r"report\(\*\*metrics\)"),
        ({"loss": np.ones(2)}, r"loss is a ndarray of shape \(2,\).*Report its mean"),
        ({"losses": [1]}, "losses is a list"),
        ({"x" * 201: 1}, "too long"),
        ({f"m{n}": n for n in range(101)}, "takes 100 metrics"),
    ],
)
def test_what_cannot_be_reported_is_refused(arguments, words):
    with pytest.raises(ConfigError, match=words):
        reported(**arguments)


def test_an_initializer_cannot_report():
    with pytest.raises(GpuSchedError, match="is for tasks"):
        Context("a", 1, [], []).report(loss=1)


class Worker:
    def __init__(self):
        self.sent, self._due = [], []
        self.relay = ReportBatcher(
            1, 0, self.sent.append, None, lambda _, then: self._due.append(then)
        )

    def end_batch(self):
        self._due.pop()()
        assert not self._due


def test_a_tight_loop_costs_one_message_a_batch_and_ever_fewer_records():
    worker, batches = Worker(), round(3600 / BATCH_SECONDS)
    for step in range(5 * batches):
        point = Point(step * BATCH_SECONDS / 5, step, {"rare": 1} if step == 9999 else {"loss": 0})
        worker.relay.report(TaskReport(1, 0, 0, point, None))
        if step % 5 == 4:
            worker.end_batch()
    assert len(worker.sent) == batches
    worker.relay.end_reports()
    points = [point for event in worker.sent for point in event.to_record]
    assert [point.step for point in points[:KEPT_ONE_BY_ONE]] == list(range(KEPT_ONE_BY_ONE))
    assert len(points) < 1100 and points[-1].step == step
    assert sum("rare" in point.metrics for point in points) == 1
