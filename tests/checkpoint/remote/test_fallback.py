"""A resume takes the newest whole checkpoint of the disks and the remote together."""

import logging
import os
import shutil
from collections import Counter

import pytest

from tests.support.buckets import Fault
from tests.support.faults import DAMAGES, flip_a_byte
from tests.support.ranks import failure, run
from tests.support.remote_jobs import Job, alone, resume, statuses, upload
from tests.support.training import catch_logs, names_in
from trainer_fsdp_fix import CheckpointError, DamagedCheckpointError, UnsupportedSetupError
from trainer_fsdp_fix.storage import files

SHARD = "optimizer/rank-00000.safetensors"


@pytest.fixture
def remote(tmp_path):
    """A folder, to which a job in `first` has uploaded two checkpoints."""
    upload(tmp_path / "first", tmp_path / "remote", 1, 2)
    return tmp_path / "remote"


def downloads(bucket):
    requests = bucket.requests("GET run/checkpoint-(?!.*fsdp_safe.json)")
    return Counter(request["line"].removeprefix("GET run/").rstrip("?") for request in requests)


def test_new_nodes_fetch_each_file_once_and_pass_it_on(disks, bucket):
    alone(lambda: upload(disks[0], bucket.url, 1, 2))
    assert run(lambda: resume(disks.here(), bucket.url), **disks.on(1, 2)) == [("checkpoint-2", {2})] * 2
    paths = set(files.walk(disks[0] / "checkpoint-2"))
    assert downloads(bucket) == Counter(f"checkpoint-2/{path}" for path in paths - {"fsdp_safe.json"})
    assert set(files.walk(disks[1] / "checkpoint-2")) == set(files.walk(disks[2] / "checkpoint-2")) == paths


def test_only_what_no_disk_has_a_good_copy_of_is_fetched(disks, bucket):
    run(lambda: upload(disks.here(), bucket.url, 1), **disks.on(0, 1))
    for disk in (0, 1):
        flip_a_byte(disks[disk] / "checkpoint-1" / SHARD)
    flip_a_byte(disks[0] / "checkpoint-1/model.safetensors")
    assert run(lambda: resume(disks.here(), bucket.url), **disks.on(0, 1)) == [("checkpoint-1", {1})] * 2
    assert downloads(bucket) == {f"checkpoint-1/{SHARD}": 1}
    assert {(disks[disk] / "checkpoint-1" / SHARD).read_bytes() for disk in (0, 1)} == {
        bucket.read(f"checkpoint-1/{SHARD}")
    }


@pytest.mark.parametrize("resumes", [True, "checkpoint-2"])
@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("path", ["model.safetensors", "fsdp_safe.json"])
def test_a_damaged_local_file_is_mended(tmp_path, remote, path, damage, resumes):
    file = tmp_path / "first/checkpoint-2" / path
    good = file.read_bytes()
    DAMAGES[damage](file)
    assert resume(tmp_path / "first", remote, resumes=resumes) == ("checkpoint-2", {2})
    assert file.read_bytes() == good


def test_an_optimizer_that_only_the_remote_still_has_comes_back(tmp_path, remote):
    shutil.rmtree(tmp_path / "first/checkpoint-2/optimizer")
    assert resume(tmp_path / "first", remote) == ("checkpoint-2", {2})
    assert (tmp_path / "first/checkpoint-2" / SHARD).exists()


def test_each_location_may_have_lost_other_files(tmp_path, remote):
    (tmp_path / "first/checkpoint-2/model.safetensors").unlink()
    flip_a_byte(remote / "checkpoint-2" / SHARD)
    assert resume(tmp_path / "first", remote) == ("checkpoint-2", {2})
    assert statuses(remote)["checkpoint-2"] == "whole"  # It has been uploaded anew.


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("path", ["model.safetensors", "fsdp_safe.json"])
def test_a_damaged_object_falls_back_to_the_checkpoint_before(tmp_path, remote, path, damage):
    DAMAGES[damage](remote / "checkpoint-2" / path)
    with Job(tmp_path / "new", remote) as job:
        assert job.resumed == ("checkpoint-1", {1})
        assert [name for name in names_in(tmp_path / "new") if "writer" not in name] == ["checkpoint-1"]
        job.save(2, value=22)
    assert resume(tmp_path / "newer", remote) == ("checkpoint-2", {22})
    is_kept = any(name.startswith("damaged-checkpoint-2-") for name in names_in(remote))
    assert is_kept == ((path, damage) != ("fsdp_safe.json", "delete"))  # Without a manifest there is no checkpoint.


def test_a_remote_with_nothing_whole_is_an_error_and_no_fresh_start(tmp_path, remote):
    for step in (1, 2):
        flip_a_byte(remote / f"checkpoint-{step}/model.safetensors")
    with pytest.raises(DamagedCheckpointError, match="no checkpoint is whole"):
        resume(tmp_path / "new", remote)


def test_the_newest_is_taken_wherever_it_is(tmp_path, remote):
    upload(tmp_path / "second", remote, 3)
    assert resume(tmp_path / "first", remote) == ("checkpoint-3", {3})
    shutil.rmtree(remote / "checkpoint-3")
    assert resume(tmp_path / "second", remote) == ("checkpoint-3", {3})
    assert statuses(remote)["checkpoint-3"] == "whole"


def test_nodes_that_have_missed_a_rollback_follow_it_and_keep_what_they_had(tmp_path, remote):
    upload(tmp_path / "first", remote, 3)
    with Job(tmp_path / "second", remote, resumes="checkpoint-1") as job:
        job.save(2, value=22)
    assert resume(tmp_path / "first", remote) == ("checkpoint-2", {22})
    assert len(list((tmp_path / "first").glob("earlier-checkpoint-2-*"))) == 1


def test_a_new_run_is_warned_and_is_the_newest_from_its_first_upload(tmp_path, remote):
    def job():
        warnings = catch_logs(logging.WARNING)
        with Job(tmp_path / "new", remote, resumes=False, limit=1) as job:
            job.save(1, value=11)
        return warnings

    assert "holds checkpoints of an earlier run (checkpoint-2, checkpoint-1)" in alone(job)[0]
    assert set(statuses(remote)) == {"checkpoint-1", "checkpoint-2"}  # The furthest of that run stays.
    assert resume(tmp_path / "newer", remote) == ("checkpoint-1", {11})


def test_a_folder_and_a_remote_of_unrelated_runs_have_no_newest(tmp_path, remote):
    upload(tmp_path / "other", tmp_path / "other remote", 5)
    with pytest.raises(CheckpointError, match="come from different runs"):
        resume(tmp_path / "other", remote)


def test_a_checkpoint_in_a_newer_format_is_not_passed_over(tmp_path, remote):
    manifest = remote / "checkpoint-2/fsdp_safe.json"
    manifest.write_text(manifest.read_text().replace('"format": 2', '"format": 3', 1))
    with pytest.raises(CheckpointError, match="Upgrade trainer_fsdp_fix"):
        resume(tmp_path / "new", remote)


@pytest.mark.parametrize("pattern", [r"GET \?.*delimiter", "GET .*fsdp_safe.json", "GET run/checkpoint-2/model"])
def test_a_store_that_fails_is_an_error_and_never_an_older_checkpoint_or_none(tmp_path, bucket, pattern):
    alone(lambda: upload(tmp_path / "first", bucket.url, 1, 2))
    bucket.inject(Fault(403, pattern))
    assert failure(lambda: resume(tmp_path / "new", bucket.url)).startswith("RemoteError")
    assert not list((tmp_path / "new").glob("*checkpoint*"))


def test_a_folder_that_the_nodes_do_not_share_is_refused(disks, tmp_path):
    error = failure(lambda: upload(tmp_path, disks.here(), 1), **disks.on(0, 1))
    assert "does not show there on rank 0" in error or "different remotes" in error


def test_the_output_folder_is_refused_as_its_own_remote(tmp_path):
    with pytest.raises(UnsupportedSetupError, match="remote is the folder that checkpoints are saved to"):
        upload(tmp_path, tmp_path, 1)


def test_a_job_that_names_the_last_local_checkpoint_is_told_of_a_later_one(tmp_path, remote):
    upload(tmp_path / "second", remote, 3)

    def job():
        warnings = catch_logs(logging.WARNING)
        return resume(tmp_path / "first", remote, resumes="checkpoint-2"), warnings

    resumed, (warning,) = alone(job)
    assert resumed == ("checkpoint-2", {2}) and f"the run came as far as {remote}/checkpoint-3" in warning


def test_a_kill_during_the_download_leaves_no_checkpoint_and_nothing_for_good(tmp_path, bucket):
    def killed():
        bucket.inject(Fault("kill", "GET run/checkpoint-1/optimizer", after=1, pids=[os.getpid()]))
        resume(tmp_path / "new", bucket.url)

    alone(lambda: upload(tmp_path / "first", bucket.url, 1))
    assert failure(killed, ranks=1) == "died" and not (tmp_path / "new/checkpoint-1").exists()
    bucket.heal()
    assert alone(lambda: resume(tmp_path / "new", bucket.url)) == ("checkpoint-1", {1})
    assert names_in(tmp_path / "new") == ["checkpoint-1"]
