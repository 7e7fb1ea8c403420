"""Kills ranks at random moments of saves, commits, prunings and resumes, and checks that the run still ends exactly.

python -m tests.soak --kills 200 --seed 0
"""

import argparse
import collections
import functools
import random
import tempfile
from pathlib import Path

import tests.conftest  # noqa: F401
from tests.support import models
from tests.support.backends import shape_of
from tests.support.faults import assert_all_whole, watch_changes
from tests.support.ranks import Disks, launch, rank, run
from tests.support.training import assert_same, names_in, train

SETUPS = [
    ("fsdp2", (0, 1)),
    ("fsdp1", (0, 0)),
    ("zero3", (0, 1)),
    ("ddp", (0, 1)),
    ("zero2", (0, 0)),
    ("fsdp1-flat", (0, 1)),
    ("fsdp2", (0, 0)),
]
KILLS_PER_RUN = 5
# Rank 0 changes about 50 files and folders in each save, and another rank fewer.
LATEST_KILL = 90


def soak(folder, *, kills, seed):
    """Returns the number of kills by set-up."""
    chance, done = random.Random(seed), collections.Counter()
    while left := kills - done.total():
        number = len(names_in(folder))
        backend, order = SETUPS[number % len(SETUPS)]
        (folder / str(number)).mkdir()
        background = number % 2 == 0
        count = _one_run(folder / str(number), backend, order, background, min(left, KILLS_PER_RUN), chance)
        done[
            f"{backend}, {'private disks' if order[1] else 'shared disk'}, {'background' if background else 'blocking'}"
        ] += count
    return done


def _one_run(folder, backend, order, background, kills, chance):
    disks = Disks(folder)
    roots = [disks[index] / "out" for index in order]
    options = {"model": functools.partial(models.llama, 0.3), "max_steps": 16, "save_steps": 1, "save_total_limit": 2}

    options["safe"] = {"async_save": background, "timeout": 15}

    def job(victim=None, moment=None):
        if rank() == victim:
            watch_changes(die_at=moment)
        return train(disks.here() / "out", backend, resume=can_resume, **options)

    whole, killed, can_resume = run(lambda: train(folder / "whole", backend, **options), **shape_of(backend)), 0, False
    while killed < kills and not any((root / "checkpoint-13").exists() for root in roots):
        victim, moment = chance.randrange(2), chance.randrange(LATEST_KILL if order[1] else LATEST_KILL // 3)
        outcomes = launch(functools.partial(job, victim, moment), **disks.on(*order))
        assert [outcome.error for outcome in outcomes].count("hung") == 0
        assert outcomes[victim].error in ("died", None), outcomes[victim].log
        if outcomes[victim].error is None:
            assert_same([outcome.value for outcome in outcomes], whole, resumed_at=outcomes[0].value.first_step)
            return killed
        killed += 1
        for root in roots:
            assert_all_whole(root)
        assert any(any(root.glob("checkpoint-*")) for root in roots) or not can_resume, "every checkpoint is gone"
        can_resume = any(any(root.glob("checkpoint-*")) for root in roots)
    resumed = run(job, **disks.on(*order))
    assert_same(resumed, whole, resumed_at=resumed[0].first_step)
    assert all(names_in(root) == ["checkpoint-15", "checkpoint-16"] for root in roots), names_in(roots[0])
    return killed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as scratch:
        for setup, count in soak(Path(scratch), **vars(parser.parse_args())).items():
            print(f"{setup}: {count} kills; every checkpoint was whole, and every run ended bit for bit")
