"""A custom loop with `remote`."""

import shutil
import threading

import pytest
from accelerate.utils import ProjectConfiguration

from tests.support import models
from tests.support.buckets import Fault
from tests.support.loops import Loop
from tests.support.ranks import failure, run
from tests.support.training import names_in
from trainer_fsdp_fix import (
    FSDPSafeConfig,
    NoCheckpointError,
    load_state,
    save_state,
    wait_for_uploads,
)
from trainer_fsdp_fix.checkpoint.remote import uploader

pytestmark = pytest.mark.training


def one_model(backend, **options):
    return Loop(backend, builders=[models.llama], **options)


def test_a_loop_with_automatic_naming_goes_on_from_the_bucket(tmp_path, bucket):
    config = FSDPSafeConfig(remote=bucket.url, remote_limit=2, auto_resume=True)

    def job(nodes, epochs):
        project = ProjectConfiguration(tmp_path / nodes, automatic_checkpoint_naming=True, total_limit=1)
        loop = one_model("fsdp2", project_config=project)
        load_state(loop.accelerator, safe_config=config)
        for _ in range(epochs):
            loop.epoch()
            save_state(loop.accelerator, safe_config=config)
            wait_for_uploads(loop.accelerator)
        return loop.outcome()

    whole = run(lambda: job("a", 3))
    assert bucket.checkpoints() == ["checkpoint_1", "checkpoint_2"]
    bucket.delete("checkpoint_2/fsdp_safe.json")
    assert run(lambda: job("b", 1)) == whole
    assert bucket.checkpoints() == ["checkpoint_1", "checkpoint_2"]


def test_a_folder_that_is_saved_over_during_its_upload_arrives_whole_and_loads_by_name_or_url(tmp_path, bucket):
    config = FSDPSafeConfig(remote=bucket.url)

    def save():
        loop = one_model("fsdp2")
        bucket.inject(Fault("hold", "PUT run/latest/"))
        save_state(loop.accelerator, tmp_path / "a/latest", safe_config=config)
        bucket.await_request("PUT run/latest/")
        loop.epoch()
        save_state(loop.accelerator, tmp_path / "a/latest", safe_config=config)
        threading.Timer(0.1, bucket.heal).start()
        wait_for_uploads(loop.accelerator)
        loop.epoch()
        return loop.outcome()

    def load(where, config=None):
        loop = one_model("fsdp2", project_dir=tmp_path / "project")
        load_state(loop.accelerator, where, safe_config=config)
        loop.epoch()
        return loop.outcome()

    whole = run(save)
    assert len(bucket.requests("PUT run/latest/fsdp_safe.json")) == 2 and bucket.checkpoints() == ["latest"]
    assert run(lambda: load(tmp_path / "b/latest", config)) == whole
    assert run(lambda: load(f"{bucket.url}/latest")) == whole
    assert not names_in(tmp_path / "project")


def test_a_folder_whose_replacement_was_cut_short_loads_as_it_was_before(tmp_path, bucket):
    config = FSDPSafeConfig(remote=bucket.url)

    def save():
        loop = one_model("single")
        loop.epoch()
        save_state(loop.accelerator, tmp_path / "a/latest", safe_config=config)
        wait_for_uploads(loop.accelerator)
        losses = list(loop.history.losses)
        loop.epoch()
        bucket.inject(Fault("cut", "PUT run/latest/fsdp_safe.json"))
        save_state(loop.accelerator, tmp_path / "a/latest", safe_config=config)
        wait_for_cut()
        return losses

    def wait_for_cut():
        while not any(request["fault"] for request in bucket.requests()):
            threading.Event().wait(0.02)

    def load():
        loop = one_model("single")
        load_state(loop.accelerator, tmp_path / "b/latest", safe_config=config)
        return loop.history.losses

    assert run(save, ranks=1) == run(load, ranks=1)


def test_a_remote_that_fails_at_the_first_save_does_not_cost_that_save(tmp_path, bucket):
    bucket.inject(Fault(403))
    config = FSDPSafeConfig(remote=bucket.url)
    error = failure(lambda: save_state(one_model("single").accelerator, tmp_path / "one", safe_config=config), ranks=1)
    assert error.startswith("RemoteError") and "has been saved locally" in error
    assert (tmp_path / "one/fsdp_safe.json").exists()


def test_two_folders_of_one_name_are_refused(tmp_path):
    def job():
        accelerator, config = one_model("single").accelerator, FSDPSafeConfig(remote=tmp_path / "remote")
        for parent in ("a", "b"):
            save_state(accelerator, tmp_path / parent / "state", safe_config=config)

    assert "would both be uploaded as" in failure(job, ranks=1)


def test_on_finished_reads_each_checkpoint_in_a_thread_before_it_is_pruned(tmp_path):
    def job():
        project = ProjectConfiguration(tmp_path, automatic_checkpoint_naming=True, total_limit=1)
        accelerator, go, seen = one_model("fsdp2", project_config=project).accelerator, threading.Event(), []

        def read(folder):
            go.wait()
            seen.append((folder.name, (folder / "model.safetensors").exists()))

        for _ in range(2):
            save_state(accelerator, on_finished=read)
        go.set()
        wait_for_uploads(accelerator)
        return seen

    assert run(job) == [[("checkpoint_0", True), ("checkpoint_1", True)], []]
    assert names_in(tmp_path / "checkpoints") == ["checkpoint_1"]


def go_on(folder, config, epochs):
    """The usual script, which loads its folder if that is there. Returns how many steps the run has made."""
    loop = one_model("single")
    if folder.exists():
        load_state(loop.accelerator, folder, safe_config=config)
    for _ in range(epochs):
        loop.epoch()
        save_state(loop.accelerator, folder, safe_config=config)
        wait_for_uploads(loop.accelerator)
    return len(loop.history.losses)


def test_neither_stale_nor_new_nodes_cost_a_named_folder_its_furthest_save(tmp_path):
    config = FSDPSafeConfig(remote=tmp_path / "remote")
    run(lambda: go_on(tmp_path / "a/latest", config, 1), ranks=1)
    shutil.copytree(tmp_path / "a", tmp_path / "stale")
    furthest = run(lambda: go_on(tmp_path / "a/latest", config, 2), ranks=1)
    assert "is out of date" in failure(lambda: go_on(tmp_path / "stale/latest", config, 1), ranks=1)
    run(lambda: go_on(tmp_path / "new/latest", config, 2), ranks=1)
    (kept,) = (tmp_path / "remote").glob("earlier-latest-*")
    assert run(lambda: go_on(kept, None, 0), ranks=1) == furthest


def test_a_missing_folder_is_not_filled_with_the_upload_of_its_namesake(tmp_path):
    config = FSDPSafeConfig(remote=tmp_path / "remote")

    def job():
        accelerator = one_model("single").accelerator
        save_state(accelerator, tmp_path / "student/best", safe_config=config)
        wait_for_uploads(accelerator)
        load_state(accelerator, tmp_path / "teacher/best", safe_config=config)

    assert failure(job, ranks=1).startswith(NoCheckpointError.__name__)


def test_a_call_with_other_settings_raises_the_failure_of_an_upload(tmp_path, bucket):
    def job():
        uploader._PATIENCE = 0
        accelerator = one_model("single").accelerator
        save_state(accelerator, tmp_path / "final", safe_config=FSDPSafeConfig(remote=bucket.url))
        load_state(accelerator, tmp_path / "final")

    bucket.inject(Fault(403, "PUT run/final/"))
    assert "access is denied" in failure(job, ranks=1)
