"""Kills ranks at random moments of saves, commits, prunings and resumes, and checks that the run still ends exactly.

Between the kills, manifests become unreadable, and second jobs start beside one that is frozen.

python -m tests.soak --kills 200 --seed 0
"""

import argparse
import collections
import errno
import functools
import random
import sys
import tempfile
from pathlib import Path

import tests.conftest  # noqa: F401

# isort: split
from transformers import TrainerCallback

from tests.support import models
from tests.support.backends import shape_of
from tests.support.faults import assert_all_whole, fail_to_open, watch_changes
from tests.support.pause import Pause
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
# Rank 0 changes about 50 files and folders in each save, and another rank fewer.
LATEST_KILL = 110
LATEST_READ = 30
STEPS = 16
OPTIONS = {"model": functools.partial(models.llama, 0.3), "max_steps": STEPS}


class OnTrainBegin(TrainerCallback):
    def __init__(self, action):
        self.action = action

    def on_train_begin(self, args, state, control, **kwargs):
        self.action()


def soak(folder, *, kills, seed, per_run=20):
    """Returns how often each fault has struck, by set-up."""
    chance, done = random.Random(seed), collections.defaultdict(collections.Counter)
    while left := kills - sum(faults["kills"] for faults in done.values()):
        number = len(names_in(folder))
        backend, order = SETUPS[number % len(SETUPS)]
        (folder / str(number)).mkdir()
        background = number % 2 == 0
        setup = (
            f"{backend}, {'private disks' if order[1] else 'shared disk'}, {'background' if background else 'blocking'}"
        )
        done[setup] += Run(folder / str(number), backend, order, background, chance).go(min(left, per_run))
        print(f"{sum(done.values(), collections.Counter())}", file=sys.stderr, flush=True)
    return done


@functools.cache
def uninterrupted(backend):
    with tempfile.TemporaryDirectory() as folder:
        return run(lambda: train(folder, backend, save_strategy="no", **OPTIONS), **shape_of(backend))


class Run:
    """One run that saves at every step, through as many jobs as its faults make necessary."""

    def __init__(self, folder, backend, order, background, chance):
        self.folder, self.backend, self.chance, self.disks = folder, backend, chance, Disks(folder)
        self.roots, self.nodes = [self.disks[index] / "out" for index in order], self.disks.on(*order)
        self.options = OPTIONS | {"save_steps": 1, "save_total_limit": 2}
        self.options["safe"] = {"async_save": background, "timeout": 30}
        self.latest_change = LATEST_KILL if order[1] else LATEST_KILL // 3
        self.step, self.faults = 0, collections.Counter()

    def go(self, kills):
        while self.faults["kills"] < kills and self.step < STEPS - 5:
            others = [self.outage, self.second_job] if self.step else []
            self.chance.choice([self.kill] * 10 + others)()
            for root in self.roots:
                assert_all_whole(root)
            steps = [int(path.name.split("-")[1]) for root in self.roots for path in root.glob("checkpoint-*")]
            assert max(steps, default=0) >= self.step, "the newest checkpoint is gone"
            self.step = max(steps, default=0)
        resumed = run(self.job, **self.nodes)
        assert_same(resumed, uninterrupted(self.backend), resumed_at=resumed[0].first_step)
        assert resumed[0].first_step >= self.step
        assert all(names_in(root) == ["checkpoint-15", "checkpoint-16"] for root in self.roots), names_in(self.roots[0])
        return self.faults

    def job(self, victim=None, prepare=None, **options):
        if rank() == victim and prepare:
            prepare()
        return train(self.disks.here() / "out", self.backend, resume=self.step > 0, **self.options | options)

    def kill(self):
        """A rank dies. In every other job it has had a read error before, which must have done no harm."""
        victim, moment = self.chance.randrange(2), self.chance.randrange(self.latest_change)
        failing_read = self.chance.randrange(2 * LATEST_READ)

        def prepare():
            watch_changes(die_at=moment)
            if failing_read < LATEST_READ:
                fail_to_open("/fsdp_safe.json", errno.ESTALE, times=1, after=failing_read)

        outcomes = launch(lambda: self.job(victim, prepare, stop=STEPS - 2), **self.nodes)
        assert "hung" not in [outcome.error for outcome in outcomes]
        assert outcomes[victim].error in ("died", None), outcomes[victim].log
        self.faults["kills"] += outcomes[victim].error == "died"

    def outage(self):
        """From some moment on, the main disk gives an error for every manifest."""
        fail = functools.partial(fail_to_open, "/fsdp_safe.json", errno.EIO, after=self.chance.randrange(LATEST_READ))
        for outcome in launch(lambda: self.job(0, fail, stop=STEPS - 2), **self.nodes):
            assert outcome.error is None or "Input/output error" in outcome.error, outcome.log
        assert not [path for root in self.roots for path in root.glob("damaged-*")]
        self.faults["outages"] += outcome.error is not None

    def second_job(self):
        """A rank freezes. Another job trains in the folder, and then the first wakes up."""
        victim, moment = self.chance.randrange(2), self.chance.randrange(self.latest_change // 3)
        pause, stop = Pause(Path(tempfile.mkdtemp(dir=self.folder))), self.step + 4

        def arm(trainer):
            if rank() == victim:
                trainer.add_callback(OnTrainBegin(lambda: watch_changes(die_at=moment, instead=pause.now)))

        def newer():
            run(lambda: self.job(stop=stop), **self.nodes)
            return self.checkpoints()

        outcomes, left = pause.run(lambda: self.job(before=arm, stop=stop), newer, **self.nodes)
        if left:
            assert self.checkpoints() == left, "the older job has changed a checkpoint"
            errors = [outcome.error for outcome in outcomes]
            assert all(error is None or error.startswith("TakenOverError") for error in errors), errors
            self.faults["second jobs"] += 1

    def checkpoints(self):
        return {path: path.read_bytes() for root in self.roots for path in root.glob("*checkpoint-*/fsdp_safe.json")}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as scratch:
        for setup, faults in soak(Path(scratch), **vars(parser.parse_args())).items():
            print(f"{setup}: {dict(faults)}; every checkpoint was whole, and every run ended bit for bit")
