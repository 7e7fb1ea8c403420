"""The policies, on entries that stand for no files."""

import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainer_fsdp_fix.checkpoint.catalog.entry import Entry, Status
from trainer_fsdp_fix.checkpoint.catalog.history import History
from trainer_fsdp_fix.checkpoint.catalog.retention import Reason, Retention, decide
from trainer_fsdp_fix.formats.lineage import Lineage


def saves(steps, run="a", generation=1, **lineage):
    """The checkpoints of one job."""
    return [
        Entry(
            f"checkpoint-{step}",
            step,
            Status.WHOLE,
            lineage=Lineage(run, f"job {generation}", generation, step, **lineage),
            can_be_thinned=True,
            runs=frozenset([run]),
        )
        for step in steps
    ]


def changed(entries, step, **changes):
    return [dataclasses.replace(entry, **changes) if entry.number == step else entry for entry in entries]


def kept(entries, **settings):
    decision = decide(History.of(entries), Retention(**settings))
    return sorted(entry.number for entry in entries if entry.name in decision.kept)


def thinned(entries, **settings):
    return sorted(entry.number for entry in decide(History.of(entries), Retention(**settings)).thin)


EIGHT = saves(range(1, 9))
SCORES = {1: 0.5, 2: 0.1, 3: 0.9, 4: 0.2, 6: 0.2}


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({}, [1, 2, 3, 4, 5, 6, 7, 8]),
        ({"limit": 3}, [6, 7, 8]),
        ({"limit": 3, "best": 2}, [2, 7, 8]),
        ({"limit": 1, "best": 2}, [2, 8]),
        ({"limit": 1, "best": 2, "is_finished": True}, [2]),
        ({"limit": 2, "keep_every": 3}, [3, 6, 7, 8]),
        ({"limit": 2, "keep_every": 4}, [4, 6, 7, 8]),
        ({"limit": 2, "keep_best": 2, "best": 2, "scores": SCORES}, [2, 4, 7, 8]),
        ({"limit": 1, "keep_best": 2, "greater_is_better": True, "scores": SCORES}, [1, 3, 8]),
    ],
    ids=str,
)
def test_the_settings(settings, steps):
    assert kept(EIGHT, **settings) == steps


def test_the_last_finite_checkpoint_keeps_its_place_and_its_optimizer():
    entries = changed(changed(saves([1, 2, 3, 4]), 3, finite=False), 4, finite=False)
    assert kept(entries, limit=2) == [2, 3, 4]
    assert thinned(entries, keep_resumable=1) == [1, 3]


def test_training_never_ends_with_a_thinned_checkpoint_alone():
    entries = changed(EIGHT, 2, status=Status.WEIGHTS_ONLY, lost_optimizer=True)
    assert kept(entries, limit=1, best=2, is_finished=True) == [2, 8]


@pytest.mark.parametrize("status", [Status.CORRUPT, Status.INCOMPLETE, Status.NEWER, Status.AMBIGUOUS])
def test_what_is_not_whole_is_not_deleted_and_takes_no_place(status):
    entries = changed(changed(EIGHT, 7, status=status), 1, status=status)
    assert kept(entries, limit=2) == [1, 6, 7, 8]
    set_aside = decide(History.of(entries), Retention(2)).corrupt
    assert [entry.number for entry in set_aside] == ([7, 1] if status is Status.CORRUPT else [])


def test_nothing_goes_unless_the_line_has_a_whole_checkpoint():
    entries = saves([4, 5, 6]) + changed(saves([1], "b", 2), 1, status=Status.CORRUPT)
    assert kept(entries, limit=1) == [1, 4, 5, 6]


@pytest.mark.parametrize(("reached", "steps"), [(3, [3, 10, 20]), (11, [11, 20]), (21, [21])])
def test_earlier_runs_keep_their_furthest_until_it_is_passed(reached, steps):
    earlier = saves([19, 20]) + saves([14, 15], "b", 2) + saves([9, 10], "c", 3)
    assert kept(earlier + saves([reached], "d", 4), limit=1) == steps


def test_the_last_run_keeps_the_checkpoint_that_a_resume_would_have_taken():
    earlier = saves([2, 8]) + saves([5, 6], generation=2, earlier_jobs={"job 1": 2})
    assert kept(earlier + saves([1], "b", 3), limit=1) == [1, 6, 8]


def test_the_end_of_training_does_not_leave_an_abandoned_branch_as_the_newest():
    entries = saves([2, 6]) + saves([4], generation=2, earlier_jobs={"job 1": 2})
    assert kept(entries, limit=1, best=2, is_finished=True) == [2, 4, 6]


def test_a_branch_that_was_rolled_back_keeps_its_furthest_with_its_best():
    entries = changed(saves([3, 6, 10, 11, 12]), 12, retention={"best": 10})
    entries += saves([7, 8], generation=2, earlier_jobs={"job 1": 6})
    history = History.of(entries)
    assert [entry.number for entry in history.line] == [8, 7, 6, 3]
    assert decide(history, Retention(2)).kept == {
        "checkpoint-12": [Reason.FURTHEST_OF_BRANCH],
        "checkpoint-10": [Reason.BEST_OF_FURTHEST],
        "checkpoint-8": [Reason.NEWEST],
        "checkpoint-7": [Reason.WITHIN_LIMIT],
    }


@pytest.mark.parametrize(("seen", "line"), [(None, [9, 3]), (9, [3])], ids=["written since", "there before"])
def test_a_checkpoint_without_lineage_goes_by_its_step_unless_the_run_has_seen_it(seen, line):
    entries = [Entry("checkpoint-9", 9, Status.WHOLE), *saves([3], seen_untracked=seen)]
    assert [entry.number for entry in History.of(entries).line] == line


COUNTS = st.none() | st.integers(1, 4)


@given(st.lists(st.tuples(st.sampled_from(Status), st.booleans(), st.booleans()), max_size=8), COUNTS, COUNTS, COUNTS)
def test_only_whole_checkpoints_are_changed_and_one_stays_resumable(states, limit, every, resumable):
    entries = [
        dataclasses.replace(entry, status=status, finite=finite, is_protected=protected)
        for entry, (status, finite, protected) in zip(EIGHT, states, strict=False)
    ]
    decision = decide(History.of(entries), Retention(limit, every, keep_resumable=resumable))
    touched = [*decision.delete, *decision.thin]
    assert all(entry.has_weights and not entry.is_protected for entry in touched)
    good = [entry for entry in entries if entry.status is Status.WHOLE and entry.finite]
    assert not good or good[-1] not in touched
