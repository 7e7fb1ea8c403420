"""A remote that other jobs have used, or are still using."""

import os

from tests.support.buckets import Fault
from tests.support.ranks import run
from tests.support.remote_jobs import Job, alone, resume, upload
from trainer_fsdp_fix.checkpoint.remote import fallback
from trainer_fsdp_fix.checkpoint.remote.tier import RemoteOptions


def killed_during_its_upload(root, bucket, step):
    def job():
        Job(root, bucket.url).__enter__().save(step)
        bucket.await_request("PUT run/checkpoint-2/")

    bucket.inject(Fault(503, "PUT run/checkpoint"))
    alone(job)
    bucket.heal()


def test_nodes_that_come_back_with_saves_that_were_never_uploaded_do_not_roll_the_run_back(tmp_path, bucket):
    alone(lambda: upload(tmp_path / "a", bucket.url, 1))
    killed_during_its_upload(tmp_path / "a", bucket, 2)
    killed_during_its_upload(tmp_path / "a", bucket, 3)
    alone(lambda: upload(tmp_path / "b", bucket.url, 100))
    assert alone(lambda: resume(tmp_path / "a", bucket.url)) == ("checkpoint-100", {100})


def test_what_another_program_puts_under_the_name_of_a_killed_upload_is_not_swept(tmp_path, bucket):
    killed_during_its_upload(tmp_path / "a", bucket, 2)
    size = (tmp_path / "a/checkpoint-2/model.safetensors").stat().st_size
    bucket.write("checkpoint-2/model.safetensors", b"x" * size)
    bucket.write("checkpoint-2/optimizer.pt", b"theirs")
    alone(lambda: upload(tmp_path / "b", bucket.url, 3))
    assert bucket.read("checkpoint-2/model.safetensors") == b"x" * size


def test_a_resume_looks_again_if_the_older_job_replaces_the_checkpoint_meanwhile(tmp_path):
    remote, fetch = tmp_path / "remote", fallback.fetch
    alone(lambda: upload(tmp_path / "a", remote, 1, limit=1))

    def late(*arguments):
        fallback.fetch = fetch
        alone(lambda: upload(tmp_path / "a", remote, 2, limit=1))
        os.unlink(remote / ".fsdp_safe-writer")  # That job stands for one that had started earlier.
        return fetch(*arguments)

    def job():
        fallback.fetch = late
        return resume(tmp_path / "b", remote)

    assert alone(job) == ("checkpoint-2", {2})


def test_a_restart_uploads_nothing_that_the_remote_has_pruned(tmp_path, bucket):
    alone(lambda: upload(tmp_path, bucket.url, 1, 2, limit=1))
    before = bucket.requests("PUT run/checkpoint")
    alone(lambda: resume(tmp_path, bucket.url, limit=1))
    assert bucket.requests("PUT run/checkpoint") == before


def test_connecting_again_leaks_no_connection(tmp_path):
    def job():
        with Job(tmp_path / "a", tmp_path / "remote") as job:
            before = len(os.listdir("/proc/self/fd"))
            for _ in range(5):
                job.manager.use_remote(RemoteOptions(str(tmp_path / "remote"), tmp_path / "a"), writes=True)
            return len(os.listdir("/proc/self/fd")) - before

    assert max(run(job)) < 5
