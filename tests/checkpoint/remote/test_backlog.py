"""A slow, frozen or absent store holds up no save, and the end of the job waits for it or raises."""

import logging
import threading

import pytest

from tests.support.buckets import Fault
from tests.support.ranks import failure, launch, rank, run
from tests.support.remote_jobs import Job, alone, resume, upload
from tests.support.training import catch_logs
from trainer_fsdp_fix import RemoteError, messages
from trainer_fsdp_fix.checkpoint.remote import uploader


def local_names(root):
    return sorted(path.name for path in root.glob("checkpoint-*"))


def commits(bucket):
    return [
        int(one["line"].split("/")[1].removeprefix("checkpoint-")) for one in bucket.requests("PUT .*/fsdp_safe.json")
    ]


def test_saves_go_on_while_the_store_is_frozen_and_then_the_best_the_newest_and_the_milestones_go(tmp_path, bucket):
    def job():
        warnings = catch_logs(logging.WARNING)
        with Job(tmp_path, bucket.url) as job:
            bucket.inject(Fault("hold", "PUT run/checkpoint"))
            job.save(1, limit=1)
            bucket.await_request("PUT run/checkpoint-1/")
            for step in range(2, 10):
                job.save(step, limit=1, keep_every=4, best=3 if step >= 3 else None)
            frozen = local_names(tmp_path), job.manager.remote.lag.figures()
            job.manager.ranks.barrier("looked")
            threading.Timer(0.3, bucket.heal).start()
        return *frozen, job.manager.remote.lag.figures(), warnings

    (kept, lag, lag_at_end, warnings), _ = run(job)
    assert kept == [f"checkpoint-{step}" for step in (1, 3, 4, 8, 9)]  # The first only because it is being sent.
    assert lag.steps == 9 and lag.seconds > 0 and lag.upload_seconds == 0
    assert [warning.split(":")[1].partition(" is ")[2] for warning in warnings] == ["3 saves behind", "6 saves behind"]
    assert commits(bucket) == [1, 3, 9, 4, 8]
    assert lag_at_end[:2] == (0, 0) and lag_at_end.upload_seconds > 0
    assert local_names(tmp_path) == bucket.checkpoints() == [f"checkpoint-{step}" for step in (3, 4, 8, 9)]


def test_remote_limit_counts_neither_the_best_nor_milestones(tmp_path):
    with Job(tmp_path / "fast", tmp_path / "durable", limit=3) as job:
        for step in range(1, 10):
            job.upload(step, limit=1, keep_every=5, best=min(step, 2), keep_resumable=2)
    assert local_names(tmp_path / "fast") == ["checkpoint-2", "checkpoint-5", "checkpoint-9"]
    assert local_names(tmp_path / "durable") == [f"checkpoint-{step}" for step in (2, 5, 7, 8, 9)]
    resumable = sorted(path.parent.name for path in (tmp_path / "durable").glob("*/optimizer"))
    assert resumable == ["checkpoint-8", "checkpoint-9"]


@pytest.mark.parametrize("action", [503, "hold"])
@pytest.mark.slow_cases("hold")
def test_the_end_raises_if_the_last_upload_cannot_be_made_and_the_next_job_makes_it(tmp_path, bucket, action):
    def job():
        uploader._PATIENCE = 0
        with Job(tmp_path / "a", bucket.url, timeout=2) as job:
            job.manager.ranks.barrier("started")
            bucket.inject(Fault(action, "PUT run/checkpoint-2/optimizer/rank-00001"))
            job.upload(1)
            job.save(2)

    error = failure(job)
    assert error.startswith("RemoteError: could not upload checkpoint-2") and "local checkpoints are untouched" in error
    bucket.heal()
    assert bucket.checkpoints() == ["checkpoint-1"]
    assert alone(lambda: resume(tmp_path / "a", bucket.url)) == ("checkpoint-2", {2})
    assert alone(lambda: resume(tmp_path / "b", bucket.url)) == ("checkpoint-2", {2})


def test_an_upload_may_take_longer_than_the_timeout_and_shows_its_progress(tmp_path, bucket):
    def job():
        messages.PROGRESS_DELAY = 0
        with Job(tmp_path, bucket.url, timeout=2) as job:
            store = job.manager.remote._catalog.store
            create = store.create
            if rank() == 1:  # One rank's link is slow.
                store.create = lambda *arguments: threading.Event().wait(3) or create(*arguments)
            job.save(1)

    outcomes = launch(job)
    assert [outcome.error for outcome in outcomes] == [None, None]
    assert "Uploading checkpoint-1" in outcomes[0].log and "Uploaded s3://" in outcomes[0].log
    assert bucket.checkpoints() == ["checkpoint-1"]


@pytest.mark.parametrize("works", [True, False])
def test_a_process_that_exits_waits_for_its_uploads_and_fails_if_they_do(tmp_path, bucket, works):
    def job():
        uploader._PATIENCE = 0
        job = Job(tmp_path, bucket.url, timeout=4).__enter__()
        bucket.inject(Fault("hold" if works else 403, "PUT run/checkpoint-1/model"))
        job.save(1)
        if works:
            threading.Timer(0.3, bucket.heal).start()
        threading._shutdown()  # What Python does when a script ends.
        return "exited"

    outcomes = launch(job)
    assert [outcome.value or outcome.error for outcome in outcomes] == ["exited" if works else "died"] * 2
    assert bucket.checkpoints() == (["checkpoint-1"] if works else [])
    assert works or "could not upload checkpoint-1" in outcomes[1].log


def test_a_failed_deletion_is_finished_later(tmp_path, bucket):
    def job():
        warnings = catch_logs(logging.WARNING)
        bucket.inject(Fault(403, "DELETE run/checkpoint-1/(?!fsdp_safe)", times=1))
        upload(tmp_path, bucket.url, 1, 2, limit=1)
        return warnings

    (warning,) = alone(job)
    assert "Nothing is lost" in warning
    assert not [path for path in bucket.paths() if "checkpoint-1" in path]


def test_a_folder_that_is_unmounted_during_the_run_is_not_made_anew(tmp_path, monkeypatch):
    monkeypatch.setattr(uploader, "_PATIENCE", 0)
    with pytest.raises(RemoteError, match="there is no folder"), Job(tmp_path / "a", tmp_path / "durable") as job:
        job.upload(1)
        (tmp_path / "durable").rename(tmp_path / "away")
        job.save(2)
    assert local_names(tmp_path / "a") == ["checkpoint-1", "checkpoint-2"] and not (tmp_path / "durable").exists()


@pytest.mark.parametrize(("is_stopping", "uploaded"), [(False, [1, 4, 3, 2]), (True, [1, 4])])
def test_what_the_limit_has_room_for_goes_last_and_not_at_a_stop(tmp_path, bucket, is_stopping, uploaded):
    def job():
        with Job(tmp_path, bucket.url) as job:
            bucket.inject(Fault("hold", "PUT run/checkpoint"))
            job.save(1)
            bucket.await_request("PUT run/checkpoint-1/")
            for step in (2, 3, 4):
                job.save(step)
            if is_stopping:
                job.manager.remote.note_stop()
            bucket.heal()

    alone(job)
    assert commits(bucket) == uploaded
