"""What an upload sends, in which order, and what it never touches."""

import json
import logging
import shutil
from collections import Counter

import pytest

from tests.support.buckets import Fault
from tests.support.faults import flip_a_byte
from tests.support.pause import Pause
from tests.support.ranks import failure, launch, rank, run
from tests.support.remote_jobs import Job, alone, resume, statuses, upload
from tests.support.training import catch_logs
from trainer_fsdp_fix.storage import files


def keys_of(requests):
    return [request["line"].split()[1].removeprefix("run/").rstrip("?") for request in requests]


def test_the_ranks_share_the_files_and_each_goes_once_before_the_manifest(disks, bucket):
    def job():
        with Job(disks.here(), bucket.url) as job:
            job.save(1)
            submitted = job.manager.remote._uploader._backlog
            job.manager.drain()
            return set(submitted._newest.sent)

    first, second = run(job, **disks.on(0, 1))
    listed = json.loads(bucket.read("checkpoint-1/fsdp_safe.json"))["files"]
    assert first and second and sorted([*first, *second]) == sorted(listed)
    sent = keys_of(bucket.requests("PUT run/checkpoint-1/"))
    assert sent[-1] == "checkpoint-1/fsdp_safe.json"
    assert Counter(sent) == Counter(path for path in bucket.paths() if path.startswith("checkpoint-1/"))
    for path in (*listed, "fsdp_safe.json"):
        assert bucket.read(f"checkpoint-1/{path}") == (disks[0] / "checkpoint-1" / path).read_bytes()


@pytest.mark.parametrize("damaged_on", [(0,), (1,), (0, 1)], ids=str)
def test_a_file_that_has_rotted_on_disk_is_not_uploaded(disks, bucket, damaged_on):
    def job():
        with Job(disks.here(), bucket.url) as job:
            bucket.inject(Fault("hold", "PUT run/.fsdp_safe-uploads/"))
            job.save(1)
            if rank() in damaged_on:
                for path in ("model.safetensors", "optimizer/rank-00000.safetensors"):
                    flip_a_byte(disks.here() / "checkpoint-1" / path)
            job.manager.ranks.barrier("damaged")
            bucket.heal()

    if len(damaged_on) == 2:
        assert "model.safetensors does not match its checksum" in failure(job, **disks.on(0, 1))
        assert not bucket.checkpoints() and "checkpoint-1/model.safetensors" not in bucket.paths()
    else:
        run(job, **disks.on(0, 1))
        assert alone(lambda: resume(disks[2], bucket.url)) == ("checkpoint-1", {1})


def test_unchanged_files_are_copied_in_the_store_unless_they_have_been_overwritten_there(tmp_path, bucket):
    def job():
        with Job(tmp_path / "a", bucket.url, limit=1, frozen=True) as job:
            job.upload(1)
            job.upload(2)
            bucket.flip_a_byte("checkpoint-2/frozen.safetensors")
            job.upload(3)

    alone(job)
    frozen = [request["line"].split("/")[:2] for request in bucket.requests("(PUT|COPY) .*/frozen.safetensors")]
    assert frozen == [
        ["PUT run", "checkpoint-1"],
        ["COPY run", "checkpoint-2"],
        ["PUT run", "checkpoint-2"],  # The damage.
        ["PUT run", "checkpoint-3"],
    ]
    assert alone(lambda: resume(tmp_path / "b", bucket.url)) == ("checkpoint-3", {3})


def test_a_folder_links_unchanged_files(tmp_path):
    upload(tmp_path / "fast", tmp_path / "durable", 1, 2, frozen=True)
    first, second = (tmp_path / f"durable/checkpoint-{step}/frozen.safetensors" for step in (1, 2))
    assert first.samefile(second) and not first.samefile(tmp_path / "fast/checkpoint-1/frozen.safetensors")


def test_a_large_file_goes_in_parts_and_comes_back_in_blocks(tmp_path, bucket):
    size = {"numel": 17 << 20}  # More than one block of checksums.
    alone(lambda: upload(tmp_path / "a", bucket.url, 1, **size))
    assert len(bucket.requests(r"PUT run/checkpoint-1/model.safetensors\?partNumber")) > 1
    assert alone(lambda: resume(tmp_path / "b", bucket.url, **size)) == ("checkpoint-1", {1})
    blocks = bucket.requests("GET run/checkpoint-1/model.safetensors")
    assert len(blocks) == 2
    assert sum(block["received"] for block in blocks) == (tmp_path / "b/checkpoint-1/model.safetensors").stat().st_size


def test_passing_faults_cost_nothing(tmp_path, bucket):
    def job():
        warnings = catch_logs(logging.WARNING)
        bucket.inject(
            Fault(503, "PUT run/checkpoint-1/model", times=2),
            Fault("cut", "PUT run/checkpoint-1/optimizer/state", times=1),
            Fault("cut answer", "PUT run/checkpoint-1/optimizer/rank", times=1),
            Fault("cut answer", "PUT run/checkpoint-1/fsdp_safe.json", times=1),
            Fault(503, r"GET \?.*checkpoint-1", times=2),
            Fault("cut answer", "GET run/checkpoint-1/model", times=1),
            Fault(503, "GET run/checkpoint-1/optimizer", times=1),
        )
        upload(tmp_path / "a", bucket.url, 1, timeout=4)
        return resume(tmp_path / "b", bucket.url), warnings

    resumed, warnings = alone(job)
    assert resumed == ("checkpoint-1", {1})
    assert len([request for request in bucket.requests() if request["fault"]]) == 9
    assert not [warning for warning in warnings if "damaged" in warning]


def test_a_second_attempt_sends_only_what_the_first_has_not(tmp_path, bucket):
    def job():
        warnings = catch_logs(logging.WARNING)
        bucket.inject(Fault(403, "PUT run/checkpoint-1/fsdp_safe.json", times=1))
        upload(tmp_path, bucket.url, 1, timeout=2)
        return warnings

    (warning,) = alone(job)
    assert "Training goes on, and the upload is tried again" in warning
    assert bucket.checkpoints() == ["checkpoint-1"] and len(bucket.requests("PUT run/checkpoint-1/model")) == 1


def test_a_step_that_is_saved_twice_takes_the_place_of_the_first(tmp_path, bucket):
    def job():
        upload(tmp_path / "a", bucket.url, 1, 2)
        with Job(tmp_path / "b", bucket.url, resumes="checkpoint-1") as job:
            job.upload(2, value=22)
        return resume(tmp_path / "c", bucket.url), statuses(bucket.url)

    assert alone(job) == (("checkpoint-2", {22}), {"checkpoint-1": "whole", "checkpoint-2": "whole"})


def test_an_older_job_uploads_and_prunes_no_more_once_a_later_one_has_started(tmp_path, bucket):
    pause = Pause(tmp_path)

    def older():
        with Job(tmp_path / "a", bucket.url, limit=1) as job:
            job.upload(1)
            pause.now()
            job.upload(2, value=-2)

    outcomes, _ = pause.run(older, lambda: alone(lambda: upload(tmp_path / "b", bucket.url, 2)), ranks=2)
    for outcome in outcomes:
        assert outcome.error.startswith("TakenOverError") and "another job has started" in outcome.error
    assert bucket.checkpoints() == ["checkpoint-1", "checkpoint-2"]
    assert alone(lambda: resume(tmp_path / "c", bucket.url)) == ("checkpoint-2", {2})


def test_a_file_of_an_older_job_that_lands_late_never_passes_for_the_later_jobs(tmp_path, bucket):
    """The older job is held in the one request that no check can come after: that which completes a large file."""
    size, complete = {"numel": 5 << 20}, r"POST run/checkpoint-2/model.safetensors\?uploadId"
    pause = Pause(tmp_path)

    def older():
        with Job(tmp_path / "a", bucket.url, **size) as job:
            job.upload(1)
            bucket.inject(Fault("hold", complete, times=1))
            job.save(2, value=-2)
            bucket.await_request(complete)
            pause.now()
            bucket.heal()

    def later():
        upload(tmp_path / "b", bucket.url, 2, **size)
        return statuses(bucket.url)

    (outcome,), before = pause.run(older, lambda: alone(later), ranks=1)
    assert outcome.error.startswith("TakenOverError")
    assert before["checkpoint-2"] == "whole" and alone(lambda: statuses(bucket.url))["checkpoint-2"] == "damaged"
    assert alone(lambda: resume(tmp_path / "c", bucket.url, **size)) == ("checkpoint-1", {1})
    # On the later job's own nodes, a resume puts it right.
    assert alone(lambda: resume(tmp_path / "b", bucket.url, **size)) == ("checkpoint-2", {2})
    assert alone(lambda: statuses(bucket.url))["checkpoint-2"] == "whole"


def test_a_file_that_is_overwritten_before_the_commit_is_sent_again(tmp_path, bucket):
    def job():
        with Job(tmp_path / "a", bucket.url, timeout=2) as job:
            listing = r"GET \?.*checkpoint-1"
            bucket.inject(Fault("hold", "PUT run/checkpoint-1/optimizer/state.pt"))
            job.save(1)
            bucket.await_request("PUT run/checkpoint-1/optimizer/state.pt")
            while "checkpoint-1/model.safetensors" not in bucket.paths():
                assert bucket.requests(listing)
            bucket.flip_a_byte("checkpoint-1/model.safetensors")
            bucket.heal()
        return resume(tmp_path / "b", bucket.url)

    assert alone(job) == ("checkpoint-1", {1})


def test_nothing_that_is_not_ours_is_touched(tmp_path, bucket):
    theirs = {
        "notes.txt": b"1",
        "checkpoint-1/notes.txt": b"2",
        "checkpoint-0/model.safetensors": b"3",
        "checkpoint-4/model.safetensors": b"4",
        "other/checkpoint-1/fsdp_safe.json": b"5",
        ".fsdp_safe-uploads/checkpoint-0.0123456789abcdef.json": b"not a receipt",
    }
    for path, data in theirs.items():
        bucket.write(path, data)
    (outcome,) = launch(lambda: upload(tmp_path, bucket.url, 1, 2, 3, 4, limit=1), ranks=1)
    assert "checkpoint-4 holds model.safetensors, which this package is not known to have put there" in outcome.error
    assert "holds checkpoint-0, checkpoint-1, checkpoint-4, without a manifest" in outcome.log
    assert {path: bucket.read(path) for path in theirs} == theirs
    assert {path.partition("/")[0] for path in bucket.paths() if path not in theirs and path[0] != "."} == {
        "checkpoint-3"
    }


def test_a_folder_that_is_read_only_in_the_remote_is_kept(tmp_path):
    remote = tmp_path / "durable"
    upload(tmp_path / "a", remote, 1)
    (remote / "checkpoint-1").chmod(0o555)
    upload(tmp_path / "a", remote, 2, 3, limit=1)
    assert statuses(remote) == {"checkpoint-1": "whole", "checkpoint-3": "whole"}


def test_checkpoints_that_another_tool_has_copied_are_resumed_from_and_pruned(tmp_path):
    upload(tmp_path / "a", tmp_path / "first", 1, 2)
    shutil.copytree(tmp_path / "first", tmp_path / "with receipts", copy_function=shutil.copyfile)
    shutil.copytree(tmp_path / "a", tmp_path / "without")
    for remote in (tmp_path / "with receipts", tmp_path / "without"):
        with Job(tmp_path / f"nodes {remote.name}", remote, limit=1) as job:
            assert job.resumed == ("checkpoint-2", {2})
            job.save(3)
        assert {path.partition("/")[0] for path in files.walk(remote) if path[0] != "."} == {"checkpoint-3"}


def test_the_remains_of_a_checkpoint_that_no_receipt_lists_are_set_aside(tmp_path):
    upload(tmp_path / "a", tmp_path / "first", 1, 2)
    remote = shutil.copytree(tmp_path / "a", tmp_path / "remote")
    (remote / "checkpoint-2/fsdp_safe.json").unlink()
    with Job(tmp_path / "b", remote) as job:
        assert job.resumed == ("checkpoint-1", {1})
        job.save(2, value=22)
    assert resume(tmp_path / "c", remote) == ("checkpoint-2", {22})
    (kept,) = remote.glob("damaged-checkpoint-2-*/model.safetensors")
    assert kept.read_bytes() == (tmp_path / "a/checkpoint-2/model.safetensors").read_bytes()
