"""The `copy` command."""

import json
import os
import shutil
import signal
import sys
import threading
import time

import pytest
import torch

from tests.formats.test_stored_checkpoints import FORMATS, counting
from tests.support.buckets import Fault
from tests.support.commands import cli, invoke
from tests.support.faults import flip_a_byte, watch_changes
from tests.support.ranks import launch, run
from tests.support.training import assert_opens, assert_same, names_in, trained
from trainer_fsdp_fix import messages

pytestmark = pytest.mark.training

STORED = FORMATS / "2/checkpoint-3"
SHARD = "optimizer/rank-00001.safetensors"
WRITES = "PUT|POST|COPY|DELETE"


def copy(*words):
    return json.loads(cli("copy", *words, "--json"))


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def source(tmp_path):
    return shutil.copytree(STORED, tmp_path / "source/checkpoint-3")


def test_from_folder_to_folder_to_store_to_store_to_folder(remote_run, bucket, tmp_path):
    before, other = files_in(remote_run.out), f"s3://{bucket.name}/other"
    assert copy(remote_run.out, tmp_path / "first")["checkpoint"] == "checkpoint-6"
    assert copy(tmp_path / "first", f"{other}/")["target"] == f"{other}/checkpoint-6"

    def between_stores():
        opened = []
        sys.addaudithook(lambda event, arguments: event == "open" and opened.append(str(arguments[0])))
        return invoke("copy", other, f"{bucket.url}/")[0], [path for path in opened if ".safetensors" in path]

    assert run(between_stores, 1) == [(0, [])]
    assert bucket.requests(WRITES)[-1]["line"] == "PUT run/checkpoint-6/fsdp_safe.json?"
    bucket.inject(Fault(403, WRITES))
    assert "Copied" in cli("copy", f"{bucket.url}/checkpoint-6", tmp_path / "last")
    assert_opens(tmp_path / "last", remote_run.results[0].logits)
    assert files_in(tmp_path / "last") == files_in(remote_run.out / "checkpoint-6")
    assert files_in(remote_run.out) == before


def test_the_folders_of_two_nodes_become_a_checkpoint_that_a_run_resumes_from_its_remote(remote_run, bucket, tmp_path):
    nodes = [shutil.copytree(remote_run.out / "checkpoint-4", tmp_path / f"node-{number}") for number in (0, 1)]
    os.remove(nodes[0] / SHARD)
    assert "Add the folders of any other nodes" in cli("copy", nodes[0], f"{bucket.url}/", status=1)
    flip_a_byte(nodes[0] / "model.safetensors")
    assert copy(*nodes, f"{bucket.url}/")["target"] == f"{bucket.url}/checkpoint-4"
    resumed = trained(tmp_path / "new", "fsdp2", save_steps=2, resume=True, safe={"remote": bucket.url})
    assert_same(resumed, remote_run.results, resumed_at=4)


def test_format_1_resumes_from_a_remote(bucket, tmp_path):
    cli("copy", FORMATS / "1", f"{bucket.url}/")
    resumed = trained(tmp_path, "fsdp1", resume=True, data=counting, safe={"remote": bucket.url})[0]
    expected = json.loads((FORMATS / "1/logits.json").read_text())
    assert resumed.first_step == 3
    torch.testing.assert_close(resumed.logits[0, -1], torch.tensor(expected), atol=1e-5, rtol=0)


def test_what_a_target_means(remote_run, tmp_path):
    fourth = remote_run.out / "checkpoint-4"
    (tmp_path / "empty").mkdir()
    for typed, made in [
        ("new", "new"),
        ("new/", "new"),
        ("empty", "empty"),
        ("run/", "run/checkpoint-4"),
        ("run", "run/checkpoint-4"),
        ("other/checkpoint-4/", "other/checkpoint-4"),
    ]:
        assert copy(fourth, f"{tmp_path}/{typed}")["target"] == str(tmp_path / made)
    assert "end TARGET with a slash" in cli("copy", fourth, tmp_path / "new")
    assert "which a resume takes, is checkpoint-4" in cli("copy", remote_run.out / "checkpoint-2", tmp_path / "run")
    assert "come from different runs" in cli("copy", STORED, tmp_path / "run")


def test_a_newer_checkpoint_that_is_not_whole_is_passed_over_with_a_warning(remote_run, tmp_path):
    os.remove(remote_run.out / "checkpoint-6" / SHARD)
    output = cli("copy", remote_run.out, tmp_path / "copy")
    assert "Warning: checkpoint-6 is not whole. The older checkpoint-4 is copied instead." in output


@pytest.mark.parametrize("kind", ["folder", "store"])
def test_a_second_copy_changes_nothing_and_checks_every_byte(source, bucket, tmp_path, kind):
    target = f"{bucket.url}/copy" if kind == "store" else tmp_path / "copy"
    assert copy(source, target)["copied"]
    bucket.inject(Fault(403, WRITES))

    def again():
        changes = watch_changes()
        return invoke("copy", source, target)[1], changes

    output, changes = run(again, 1)[0]
    assert ("is a whole copy" in output, changes) == (True, [])
    bucket.heal()
    if kind == "store":
        bucket.flip_a_byte(f"copy/{SHARD}")
    else:
        flip_a_byte(target / SHARD)
    assert f"{target}/{SHARD} does not match its checksum" in cli("copy", source, target, status=1)
    assert "holds another checkpoint" in cli("copy", FORMATS / "1", target, status=2)


def test_a_flipped_byte_stops_the_copy_and_leaves_nothing(source, bucket, tmp_path):
    other = f"s3://{bucket.name}/other/"
    for path, data in files_in(source).items():  # Without a receipt, only the checksums show the damage.
        bucket.write(f"checkpoint-3/{path}", data)
    bucket.flip_a_byte(f"checkpoint-3/{SHARD}")
    flip_a_byte(source / SHARD)
    for origin in (source, bucket.url):
        for target in (tmp_path / "copy", other):
            assert f"{SHARD} does not match its checksum" in cli("copy", origin, target, status=1)
    assert names_in(tmp_path) == ["source"]
    assert "Contents" not in bucket.client.list_objects_v2(Bucket=bucket.name, Prefix="other/")


def test_a_killed_upload_is_half_written_and_a_rerun_sends_only_the_rest(source, bucket):
    def killed():
        bucket.inject(Fault("kill", "PUT run/checkpoint-3/rng", pids=(os.getpid(),)))
        invoke("copy", source, f"{bucket.url}/")

    assert launch(killed, 1)[0].error == "died"
    bucket.heal()
    assert "half-written" in cli("inspect", bucket.url, status=1)
    bucket.flip_a_byte("checkpoint-3/config.json")
    cli("copy", source, bucket.url)
    assert len(bucket.requests("PUT run/checkpoint-3/model.safetensors")) == 1
    assert cli("verify", bucket.url) == "checkpoint-3: good\n"


def test_a_killed_copy_to_a_folder_is_absent_and_a_rerun_clears_up(source, tmp_path):
    def copying(name, die_at=None):
        changes = watch_changes(die_at)
        invoke("copy", source, f"{tmp_path}/{name}/")
        return len(changes)

    total = run(lambda: copying("whole"), 1)[0]
    for die_at in (total // 3, 2 * total // 3):
        assert launch(lambda: copying("run", die_at), 1)[0].error == "died"  # noqa: B023
        assert not (tmp_path / "run/checkpoint-3").exists()
    cli("copy", source, f"{tmp_path}/run/")
    assert names_in(tmp_path / "run") == ["checkpoint-3"]
    assert files_in(tmp_path / "run") == files_in(source.parent)


def test_ctrl_c_leaves_no_temporary_file_in_a_folder_that_is_a_remote(source, remote_run):
    def interrupt(event, arguments):
        if event == "open" and str(arguments[0]) == str(source / "model.safetensors"):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.2)  # So that the file is still under way when the main thread stops.

    def copying():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.addaudithook(interrupt)
        return invoke("copy", source, remote_run.remote)[0], list(remote_run.remote.rglob("*.tmp"))

    assert run(copying, 1) == [(1, [])]
    assert not (remote_run.remote / "checkpoint-3/fsdp_safe.json").exists()


def test_files_that_the_manifest_lacks_are_named_and_a_deleted_optimizer_stays_deleted(source, bucket, tmp_path):
    (source / "notes\x1b.txt").write_text("")
    shutil.rmtree(source / "optimizer")
    assert "not copied: notes\\x1b.txt" in cli("copy", source, f"{bucket.url}/")
    bucket.write("checkpoint-3/eval/results.json", b"{}")
    assert copy(bucket.url, tmp_path / "copy")["left_out"] == ["eval/results.json"]
    assert cli("verify", tmp_path / "copy") == "copy: good (weights only)\n"
    assert "another revision" in cli("copy", STORED, tmp_path / "copy", status=2)


def test_refusals(source, bucket, tmp_path):
    (tmp_path / "used").mkdir()
    (tmp_path / "used/notes.txt").write_text("")
    bucket.write("checkpoint-3/notes.txt", b"")
    stock = shutil.copytree(source, tmp_path / "stock", ignore=shutil.ignore_patterns("fsdp_safe*", "rng", "optimizer"))
    before = files_in(tmp_path)
    for origin, target, message in [
        (source, tmp_path / "used", "holds notes.txt"),
        (source, tmp_path / "used/notes.txt", "is a file"),
        (source, bucket.url, "holds notes.txt"),
        (source, source / "inner", "lies inside the checkpoint"),
        (source, tmp_path / "checkpoint-7", "is of step 3"),
        (source, "", "TARGET is empty"),
        (stock, tmp_path / "copy", "trainer-fsdp-fix export"),
    ]:
        assert message in cli("copy", origin, target, status=2)
    assert (files_in(tmp_path), bucket.paths()) == (before, ["checkpoint-3/notes.txt"])


def test_progress(source, tmp_path, monkeypatch):
    monkeypatch.setattr(messages, "PROGRESS_DELAY", 0)
    assert "Copying checkpoint-3" in cli("copy", source, tmp_path / "copy")
