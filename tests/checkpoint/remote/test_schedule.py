"""The order in which waiting checkpoints are uploaded."""

from trainer_fsdp_fix.checkpoint.catalog.entry import Entry, Status
from trainer_fsdp_fix.checkpoint.catalog.retention import Retention
from trainer_fsdp_fix.checkpoint.remote.schedule import schedule
from trainer_fsdp_fix.formats.lineage import Lineage


def order(steps, retention, *, not_finite=(), newest_first=True):
    waiting = [
        Entry(
            f"checkpoint-{step}",
            step,
            Status.WHOLE,
            save_id=str(step),
            lineage=Lineage("run", "job", count=step),
            finite=step not in not_finite,
        )
        for step in steps
    ]
    found = schedule(waiting, [], waiting[-1], retention, newest_first=newest_first)
    return [[entry.number for entry in entries] for entries in found]


def test_the_newest_goes_first_and_what_would_be_pruned_does_not_go():
    assert order(range(1, 7), Retention(limit=3)) == [[6], [5, 4]]


def test_milestones_take_turns_with_the_newest():
    retention = Retention(limit=1, keep_every=2)
    assert order(range(1, 6), retention) == [[5, 2, 4], []]
    assert order(range(1, 6), retention, newest_first=False) == [[2, 4, 5], []]


def test_the_best_goes_before_the_checkpoints_that_name_it():
    assert order(range(1, 5), Retention(limit=1, best=2, counts_best=False)) == [[2, 4], []]


def test_the_last_finite_checkpoint_is_needed():
    assert order(range(1, 5), Retention(limit=1), not_finite=(3, 4)) == [[4, 2], []]


def test_folders_that_stand_alone_all_go():
    assert order(range(1, 4), None) == [[3, 1, 2], []]
