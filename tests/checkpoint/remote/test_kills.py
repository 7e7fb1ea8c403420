"""SIGKILL before each change to the store that an upload, a commit, a replacement, a thinning or a deletion makes."""

import itertools
import os
import shutil
import signal
import sys

import pytest

from tests.support.buckets import Bucket, Fault
from tests.support.ranks import launch
from tests.support.remote_jobs import Job, alone, statuses, upload
from trainer_fsdp_fix.storage import files


class InBucket:
    def __init__(self, bucket, prepared):
        self.bucket = Bucket(bucket.endpoint)
        self.location = self.bucket.url
        for path in files.walk(prepared):
            if path[0] != ".":
                self.bucket.write(path, (prepared / path).read_bytes())

    def die_before(self, change):
        self.bucket.inject(Fault("kill", "PUT|POST|COPY|DELETE", after=change, pids=[os.getpid()]))

    def heal(self):
        self.bucket.heal()

    def paths(self):
        return self.bucket.paths()


class InFolder:
    def __init__(self, folder, prepared):
        self.location = shutil.copytree(prepared, folder)

    def die_before(self, change):
        changes = itertools.count()

        def hook(event, arguments):
            is_change = event in ("os.link", "os.rename") or (event == "os.remove" and ".tmp" not in str(arguments[0]))
            if is_change and next(changes) == change:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(hook)

    def heal(self):
        pass

    def paths(self):
        return list(files.walk(self.location))


def next_step(job):
    """Uploads checkpoint-3, thins checkpoint-2 and deletes checkpoint-1."""
    job.save(3, limit=2, keep_resumable=1)


def same_step_again(job):
    job.save(2, value=22, limit=2)


SCENARIOS = {
    "next step": ("checkpoint-2", next_step, [("checkpoint-2", {2}), ("checkpoint-3", {3})]),
    "same step again": ("checkpoint-1", same_step_again, [("checkpoint-2", {2}), ("checkpoint-2", {22})]),
}


@pytest.mark.parametrize(
    ("kind", "scenario"),
    [
        ("bucket", "next step"),
        pytest.param("bucket", "same step again", marks=pytest.mark.slow),
        pytest.param("folder", "next step", marks=pytest.mark.slow),
        ("folder", "same step again"),
    ],
)
@pytest.mark.slow_cases("folder-same step again")
def test_a_kill_at_any_moment_leaves_the_old_checkpoint_or_the_new_and_nothing_for_good(
    tmp_path, bucket, kind, scenario
):
    start, save, (old, new) = SCENARIOS[scenario]
    upload(tmp_path / "first", tmp_path / "prepared", 1, 2)
    found = []
    for change in itertools.count():
        home = tmp_path / str(change)
        remote = InBucket(bucket, tmp_path / "prepared") if kind == "bucket" else InFolder(home, tmp_path / "prepared")

        def killed(remote=remote, home=home, change=change):
            with Job(home.with_suffix(".a"), remote.location, resumes=start) as job:
                follower = job.manager.remote
                del job.manager.followers["remote"]  # So that the local save is over before the changes are counted.
                save(job)
                remote.die_before(change)
                follower.submit(job.manager.last, job.manager.ranks)
                follower.wait(job.manager.ranks)
                return "survived"

        def on_new_nodes(remote=remote, home=home):
            seen = statuses(remote.location)
            with Job(home.with_suffix(".b"), remote.location, limit=1) as job:
                job.save(9)
            return seen, job.resumed

        (outcome,) = launch(killed, ranks=1)
        remote.heal()
        seen, (name, values) = alone(on_new_nodes) if kind == "bucket" else on_new_nodes()
        assert "damaged" not in seen.values(), (change, seen)
        found.append((name.removeprefix("earlier-")[:12], values))
        others = [path for path in remote.paths() if "checkpoint-9" not in path]
        assert others == [".fsdp_safe-writer"], change
        if outcome.error != "died":
            assert outcome.value == "survived", outcome.log
            break
    assert len(found) > 8 and old in found and new in found
    assert found == sorted(found, key=[old, new].index)
