"""Judging heartbeats, and merging metrics."""

from aiocluster._core.hangs import HangWatch, Verdict
from aiocluster._core.merging import Family, Totals


def verdicts(watch, beat, start, seconds):
    times = (start + step / 5 for step in range(seconds * 5))
    return [(round(now), verdict) for now in times for _, verdict in watch.look({1: beat}, now)]


def test_block_is_reported_once_and_a_hang_at_its_timeout():
    watch = HangWatch(30)
    assert verdicts(watch, 1, 0, 10) == [(1, Verdict.BLOCKED)]
    assert verdicts(watch, 2, 10, 10) == []
    assert verdicts(watch, 3, 40, 31) == [(41, Verdict.BLOCKED), (70, Verdict.HUNG)]
    assert verdicts(HangWatch(None), 1, 0, 100) == [(1, Verdict.BLOCKED)]


def test_time_in_which_the_primary_was_paused_does_not_count():
    watch = HangWatch(1)
    assert [*watch.look({1: 1}, 0), *watch.look({1: 1}, 1000)] == []


def histogram(buckets):
    return [
        Family("h", "histogram", "", [("h_bucket", {"le": le}, n) for le, n in buckets.items()])
    ]


def test_histogram_whose_bounds_change_stays_cumulative():
    totals = Totals()
    totals.add(histogram({"1.0": 2, "10.0": 5, "+Inf": 6}), None)
    totals.add(histogram({"5.0": 10, "+Inf": 20}), 0)
    assert totals.families() == histogram({"1.0": 2, "5.0": 12, "10.0": 15, "+Inf": 26})


def test_counter_survives_a_generation_in_which_it_was_a_gauge():
    totals, counter = Totals(), [Family("n", "counter", "", [("n_total", {}, 5)])]
    totals.add(counter, None)
    totals.add([Family("n", "gauge", "", [("n", {}, 1)])], None)
    assert totals.families() == counter


def test_gauges_keep_their_own_labels_and_go_with_their_worker():
    gauge = [Family("g", "gauge", "", [("g", {"worker": "mail"}, 1)])]
    retired = Totals()
    retired.add(gauge, None)
    (totals := retired.copy()).add(gauge, 3)
    assert totals.families()[0].samples == [("g", {"aiocluster_worker": "3", "worker": "mail"}, 1)]
    assert retired.families() == []
