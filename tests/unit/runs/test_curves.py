"""Which of a trial's reports make its line in the report."""

from charm_gpusched.runs.records.trials import StoredPoint, Trial
from charm_gpusched.runs.report.curves import curves_of


def line(*points):
    (curve,) = curves_of({"1.0": Trial(points=list(points))})
    return curve["lines"]["1.0"]


def point(step, loss, attempt=0, rank=0, time=0):
    return StoredPoint(time, attempt, rank, step, {"loss": loss})


def test_a_retry_replaces_only_the_steps_that_it_does_again():
    first = [point(step, 9) for step in range(4)]
    assert line(*first, point(2, 5, attempt=1)) == [(0, 9), (1, 9), (2, 5)]
    assert line(*first, point(0, 5, attempt=1)) == [(0, 5)]


def test_a_group_has_the_line_of_its_lowest_rank_that_reports():
    assert line(point(0, 3, rank=2), point(0, 4, rank=1), point(1, 5, rank=1)) == [(0, 4), (1, 5)]


def test_without_steps_the_line_goes_by_time():
    assert line(point(None, 2, time=50), point(None, "nan", time=51.5)) == [(0, 2), (1.5, None)]


def test_a_long_line_is_thinned_but_keeps_its_ends_spikes_and_gaps():
    odd = {0: 1, 1234: 99, 2345: -99, 3456: None, 9999: 1}
    thinned = line(*(point(step, odd.get(step, 1) or "nan") for step in range(10_000)))
    assert len(thinned) <= 1000 and set(odd.items()) <= set(thinned)
