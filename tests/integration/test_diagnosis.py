"""The first finding names the known cause, and a healthy program has none."""

import functools
import itertools

import pytest
from diagnoses import BUSY_FAULTS, FAULTS, HEALTHY, trace_together

BATCHES = [
    *itertools.batched([*FAULTS, *HEALTHY], 19, strict=False),
    *([each] for each in BUSY_FAULTS),
]
CASES = {str(case): case for batch in BATCHES for case in batch}


@functools.cache
def reports_of(batch):
    return dict(zip(map(str, BATCHES[batch]), trace_together(BATCHES[batch]), strict=True))


def report(name):
    return reports_of(next(at for at, each in enumerate(BATCHES) if CASES[name] in each))[name]


@pytest.mark.parametrize("name", CASES)
def test_the_first_finding(name):
    assert CASES[name].grade(report(name)) == "right", report(name)["summary"]


@pytest.mark.parametrize("name", CASES)
def test_the_parts_of_an_account_add_up(name):
    (account,) = report(name)["accounts"]
    assert sum(each["bytes"] for each in account["parts"]) == account["rss"] + account["swap"]


@pytest.mark.parametrize("name", ["tree", "copies", "regcomp", "cycle", "many-paths", "jobs"])
def test_one_cause_is_one_finding(name):
    (finding,) = report(name)["findings"]
    key = "lost_bytes" if finding["cause"] == "lost" else "bytes"
    assert finding["bytes"] == pytest.approx(sum(e[key] for e in report(name)["stacks"]), rel=0.02)


def test_lost_and_growing_are_separate_facts():
    _, lost = report("one-loss")["findings"]
    assert lost["bytes"] == 700
    assert lost["bytes_per_hour"] is None


def test_an_earlier_loss_goes_with_the_stack_that_makes_such_blocks():
    # All but those that a stale pointer hides, at their usable size.
    assert 29_990 * 712 < report("earlier-loss")["findings"][0]["earlier_bytes"] <= 30_000 * 712
    assert "20.4 MiB more of these were lost earlier" in report("earlier-loss")["summary"]


def test_so_does_what_was_kept_earlier():
    (finding,) = report("earlier-sessions")["findings"]
    assert finding["earlier_bytes"] == pytest.approx(3000 * 3424, rel=0.01)


@pytest.mark.parametrize("name", ["warm-up", "batches", "trickle"])
def test_memory_that_grew_is_not_called_steady(name):
    assert "steady" not in report(name)["summary"]
    assert not report(name)["summary"].startswith("Nothing")


def test_the_change_of_an_account_is_what_the_program_kept():
    parts = {each["kind"]: each["change"] for each in report("warm-up")["accounts"][0]["parts"]}
    assert parts["used"] == pytest.approx(100 * 100_000, rel=0.01)


def test_a_full_caches_stack_is_steady():
    (stack,) = report("cache")["stacks"]
    assert stack["verdict"] == "steady"
    assert stack["replaced_bytes"] == stack["bytes"]
