"""Stores that refuse some requests, are full, hang, or change their tags."""

import os
import time

import pytest

from tests.support.buckets import Fault
from tests.support.faults import flip_a_byte
from tests.support.ranks import can_mount, failure, mount, own_mounts, rank
from tests.support.remote_jobs import Job, alone, statuses, upload
from trainer_fsdp_fix import RemoteError
from trainer_fsdp_fix.checkpoint.remote import uploader


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(uploader, "_PATIENCE", 0.5)
    monkeypatch.setattr(uploader, "_PAUSE", 0.02)


@pytest.mark.skipif(not can_mount(), reason="needs a filesystem of its own")
def test_a_full_remote_makes_room_by_sweeping_what_a_failed_upload_has_left(tmp_path):
    """A checkpoint takes 2 MB."""
    remote = tmp_path / "remote"
    remote.mkdir()

    def job():
        own_mounts()
        mount("none", remote, "tmpfs", data="size=5900k")
        with Job(tmp_path / "a", remote, limit=1, numel=1 << 18) as job:
            job.upload(1)
            (remote / "other").write_bytes(bytes(2200 << 10))
            with pytest.raises(RemoteError, match="No space"):
                job.upload(2)
            (remote / "other").write_bytes(bytes(1400 << 10))
            job.upload(3)
        return statuses(remote)

    assert alone(job) == {"checkpoint-3": "whole"}


def test_a_milestone_that_the_store_refuses_does_not_starve_the_later_checkpoints(tmp_path, bucket):
    def job():
        job = Job(tmp_path, bucket.url, limit=1).__enter__()
        job.upload(1)
        bucket.inject(Fault(403, "PUT run/checkpoint-10/"))
        job.save(10, keep_every=10)
        for step in (11, 12):
            job.save(step, keep_every=10)
            bucket.await_request(f"PUT run/checkpoint-{step}/fsdp_safe.json")
        job.manager.drain()

    assert "checkpoint-10" in failure(job, ranks=1)
    assert bucket.checkpoints() == ["checkpoint-12"]


def test_a_store_that_refuses_to_copy_is_sent_the_frozen_file(tmp_path, bucket):
    bucket.inject(Fault(403, "COPY"))
    alone(lambda: upload(tmp_path, bucket.url, 1, 2, frozen=True))
    assert bucket.read("checkpoint-2/frozen.safetensors") == (tmp_path / "checkpoint-2/frozen.safetensors").read_bytes()


def test_a_passing_fault_late_in_the_last_upload_is_retried(tmp_path):
    def job():
        with Job(tmp_path / "a", tmp_path / "remote") as job:
            store = job.manager.remote._catalog.store
            create = store.create

            def slow(path, *arguments):
                if path == "checkpoint-2/model.safetensors":
                    store.create = create
                    time.sleep(2 * uploader._PATIENCE)
                    raise RemoteError("Stale file handle")
                return create(path, *arguments)

            store.create = slow
            job.save(1)
            job.save(2)
        return statuses(tmp_path / "remote")

    assert alone(job)["checkpoint-2"] == "whole"


def test_a_folder_that_hangs_ends_in_an_error_on_every_rank(tmp_path):
    """Opening a FIFO blocks, as it does on a hard NFS mount whose server is gone."""

    def job():
        with Job(tmp_path / "a", tmp_path / "remote", timeout=3) as job:
            if rank() == 0:
                (tmp_path / "remote/.fsdp_safe-writer").unlink()
                os.mkfifo(tmp_path / "remote/.fsdp_safe-writer")
            job.save(1)

    assert "has not answered for 3 s" in failure(job)


def test_touched_files_are_checked_and_then_pruned_and_a_changed_one_is_not(tmp_path):
    remote = tmp_path / "remote"

    def job():
        with Job(tmp_path / "a", remote, limit=1) as job:
            for step in range(1, 5):
                job.upload(step)
                if step == 1:
                    flip_a_byte(remote / "checkpoint-1/model.safetensors")
                for path in remote.glob(f"checkpoint-{step}/*"):
                    os.utime(path, (step, step))
        return statuses(remote)

    assert alone(job) == {"checkpoint-1": "damaged", "checkpoint-4": "damaged"}
    alone(lambda: upload(tmp_path / "a", remote, limit=1))
    assert alone(lambda: statuses(remote)) == {"checkpoint-1": "damaged", "checkpoint-4": "whole"}
    assert not list(remote.glob("damaged-*"))
