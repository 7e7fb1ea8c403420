"""`inspect`, `verify` and `export` on URLs, and on a folder that was a run's remote."""

import json
import os
import shutil
import signal
import sys
import tempfile
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from tests.support import models
from tests.support.buckets import Fault
from tests.support.commands import cli, invoke
from tests.support.ranks import run
from tests.support.training import assert_opens, best_at, names_in, trained
from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.checkpoint.manager import CheckpointManager
from trainer_fsdp_fix.checkpoint.state.model_weights import ModelWeights
from trainer_fsdp_fix.distributed.ranks import Ranks

pytestmark = pytest.mark.training

FORMATS = Path(__file__).parents[1] / "formats"
READ_ONLY = Fault(403, "PUT|POST|COPY|DELETE")
SHARD = "optimizer/rank-00001.safetensors"


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    """The folder for temporary files. Each test must leave it empty."""
    folder = tmp_path / "tmp"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.chdir(tmp_path)
    yield folder
    assert not list(folder.glob("fsdp_safe*"))
    assert not [name for name in names_in(tmp_path) if name.startswith(("s3:", ".fsdp_safe"))]


def rows_of(*words, status=0):
    return json.loads(cli(*words, "--json", status=status))


def downloads(bucket):
    """The files of checkpoints that have been asked for, apart from manifests."""
    paths = [one["line"].removeprefix("GET run/").rstrip("?") for one in bucket.requests("GET run/checkpoint")]
    return [path for path in paths if not path.endswith("fsdp_safe.json")]


def test_inspect_says_of_a_url_what_it_says_of_a_folder_and_downloads_no_tensors(filled, remote_run):
    filled.inject(READ_ONLY)
    assert rows_of("inspect", filled.url) == rows_of("inspect", remote_run.remote)
    assert cli("inspect", f"{filled.url}/checkpoint-4/") == cli("inspect", remote_run.out / "checkpoint-4")
    assert {Path(path).name for path in downloads(filled)} == {"trainer_state.json"}


def test_inspect_goes_by_the_limit_of_the_remote(filled, remote_run):
    cli("copy", remote_run.out / "checkpoint-2", filled.url)
    assert [row["kept"] for row in rows_of("inspect", filled.url)] == [[], ["within the limit"], ["newest"]]
    assert rows_of("inspect", remote_run.out)[0]["kept"] == ["no limit"]


def test_inspect_shows_unfinished_uploads_overwritten_objects_and_folders_of_others(filled):
    filled.delete("checkpoint-6/fsdp_safe.json")
    filled.flip_a_byte(f"checkpoint-4/{SHARD}")
    filled.write("checkpoint-9/model.safetensors", b"")
    rows = rows_of("inspect", filled.url, status=1)
    assert [row["state"] for row in rows] == ["damaged", "half-written"]
    assert rows[0]["problems"] == [f"{filled.url}/checkpoint-4/{SHARD} has been overwritten since its upload."]
    assert "The weights are whole" in rows[0]["rescue"]
    assert "Left out for lack of fsdp_safe.json: checkpoint-9" in cli("inspect", filled.url, status=1)
    assert "download it first" in cli("inspect", f"{filled.url}/checkpoint-9", status=2)


def test_verify_reads_each_file_once_and_has_one_large_file_at_a_time_on_the_disk(filled, remote_run, temporary):
    def verify():
        def count_files(event, arguments):
            if event == "open" and str(arguments[0]).endswith(".safetensors"):
                counts.append(len(list(temporary.rglob("*.safetensors"))))

        counts = []
        sys.addaudithook(count_files)
        return invoke("verify", filled.url), max(counts)

    filled.inject(READ_ONLY)
    assert run(verify, 1) == [((0, cli("verify", remote_run.remote)), 1)]
    files = [path for path in filled.paths() if path.startswith("checkpoint") and "fsdp_safe" not in path]
    assert sorted(downloads(filled)) == files


def test_verify_names_each_bad_file(filled):
    filled.flip_a_byte(f"checkpoint-4/{SHARD}")
    filled.flip_a_byte("checkpoint-4/scheduler.pt")
    filled.write("checkpoint-4/config.json", b"{}")
    filled.delete("checkpoint-4/model.safetensors")
    damaged, good = rows_of("verify", filled.url, status=1)
    assert (damaged["state"], good["good"]) == ("damaged", True)
    named = {problem.removeprefix(f"{filled.url}/checkpoint-4/").split()[0] for problem in damaged["problems"]}
    assert named == {SHARD, "scheduler.pt", "config.json", "model.safetensors"}


def test_verify_finds_values_that_are_not_finite(bucket, tmp_path):
    model = nn.Linear(3, 2)
    model.weight.data[0] = torch.nan
    with CheckpointManager(Ranks()).saving(tmp_path / "last") as pending:
        pending.add([ModelWeights("model", backend_of(model))])
    cli("copy", tmp_path / "last", f"{bucket.url}/")
    assert "3 values that are not finite" in cli("verify", bucket.url, status=1)
    assert rows_of("verify", f"{bucket.url}/last", status=1) == rows_of("verify", tmp_path / "last", status=1)


def test_a_scrambled_checkpoint_is_recognised_and_repaired(bucket, tmp_path):
    folder = FORMATS / "1-round-robin/checkpoint-3"
    cli("copy", folder, f"{bucket.url}/")
    assert rows_of("inspect", bucket.url, status=1)[0]["state"] == "scrambled"
    for name, source in (("fetched", bucket.url), ("local", folder)):
        cli("export", source, tmp_path / name)
    assert Path("fetched/model.safetensors").read_bytes() == Path("local/model.safetensors").read_bytes()


def test_export_fetches_no_training_state_unless_it_is_resumable(filled, remote_run, tmp_path):
    filled.inject(READ_ONLY)
    assert rows_of("export", filled.url, "model")["checkpoint"] == "checkpoint-6"
    assert_opens("model", remote_run.results[0].logits)
    needed = ("config.json", "generation_config.json", "model.safetensors", "trainer_state.json")
    assert set(downloads(filled)) == {f"checkpoint-6/{name}" for name in needed}
    cli("export", f"{filled.url}/checkpoint-4", "fetched", "--resumable")
    cli("export", remote_run.out / "checkpoint-4", "local", "--resumable")
    assert names_in(tmp_path / "fetched") == names_in(tmp_path / "local")
    torch.testing.assert_close(*(torch.load(f"{name}/optimizer.pt")["state"] for name in ("fetched", "local")))


def test_export_takes_the_best_adapter_from_a_url(bucket, tmp_path):
    options = best_at(1) | {"max_steps": 3, "load_best_model_at_end": False}
    trained(tmp_path / "out", "single", model=models.lora, safe={"remote_limit": 2, "remote": "remote"}, **options)
    for step in (1, 2, 3):
        cli("copy", f"out/checkpoint-{step}", f"{bucket.url}/")
    assert [row["kept"] for row in rows_of("inspect", bucket.url)] == [["best"], ["within the limit"], ["newest"]]
    assert rows_of("export", bucket.url, "fetched", "--best")["checkpoint"] == "checkpoint-1"
    cli("export", tmp_path / "out", "local", "--best")
    assert names_in(tmp_path / "fetched") == names_in(tmp_path / "local")
    torch.testing.assert_close(*(load_file(f"{name}/adapter_model.safetensors") for name in ("fetched", "local")))


def test_export_goes_by_checksums(bucket, remote_run):
    for path in remote_run.out.glob("checkpoint-[46]/**/*.*"):  # As another tool uploads them, without receipts.
        bucket.write(path.relative_to(remote_run.out), path.read_bytes())
    bucket.flip_a_byte("checkpoint-6/model.safetensors")
    report = rows_of("export", bucket.url, "model")
    assert (report["checkpoint"], report["skipped"]) == ("checkpoint-4", ["checkpoint-6 has no whole weights."])
    assert "does not match its checksum" in cli("export", f"{bucket.url}/checkpoint-6", "other", status=1)


@pytest.mark.parametrize("refused", ["", "GET run/checkpoint-6/(model|trainer)"])
def test_a_store_that_refuses_is_neither_empty_nor_damaged(filled, tmp_path, refused):
    filled.inject(Fault(403, refused))
    for words in (["inspect"], ["verify"], ["export", "model"], ["copy", "model"]):
        output = cli(words[0], filled.url, *words[1:], status=1)
        assert "Error: cannot " in output
        assert "damaged" not in output
    assert not (tmp_path / "model").exists()


def test_an_empty_url_is_no_checkpoint_and_a_missing_bucket_is_an_error(bucket):
    assert "there is no checkpoint at" in cli("inspect", bucket.url, status=2)
    assert "cannot list" in cli("inspect", f"s3://{bucket.name}-absent/run", status=1)


@pytest.mark.parametrize("words", [["verify"], ["export", "model"], ["copy", "model"]])
def test_ctrl_c_leaves_no_files(filled, tmp_path, words):
    held = "GET run/checkpoint-6/model.safetensors"

    def interrupt():
        filled.await_request(held)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def command():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt).start()
        return invoke(words[0], f"{filled.url}/checkpoint-6", *words[1:])

    filled.inject(Fault("hold", held))
    assert run(command, 1) == [(1, "\nAborted!\n")]
    assert names_in(tmp_path) == ["out", "remote", "tmp"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["prune", "s3://bucket/run", "--limit", 1], "prune takes folders"),
        (["plan", "s3://bucket/model"], "plan takes a Hub name"),
        (["verify", "s3://bucket/run", "--accept-edits"], "does not change a checkpoint in a store"),
        (["export", FORMATS / "2", "s3://bucket/model"], "trainer-fsdp-fix copy"),
        (["export", FORMATS / "2", "model", "--base", "s3://bucket/model"], "--base takes"),
        (["copy", FORMATS / "2", "s3:"], "must have the form"),
        (["copy", FORMATS / "2", "s3://key:secret@bucket/run"], "no credentials"),
        (["copy", FORMATS / "2", f"s3://bucket/{'x' * 1000}"], "at most 900 bytes"),
        (["inspect", "ftp://bucket/run"], "must begin with s3://"),
        (["inspect", FORMATS / "2", "s3://bucket/run"], "must be the only"),
    ],
)
def test_refusals(bucket, words, message):
    output = cli(*words, status=2)
    assert message in output
    assert "secret" not in output


def test_a_folder_that_was_a_remote(remote_run):
    remote = remote_run.remote
    assert "does not change" in cli("verify", remote, "--accept-edits", status=2)
    cli("copy", remote_run.out / "checkpoint-2", remote)
    os.remove(remote / "checkpoint-6/fsdp_safe.json")
    shutil.rmtree(remote / "checkpoint-6/optimizer")
    for command in ("inspect", "verify"):
        rows = rows_of(command, remote, status=1)
        assert [row["state"] for row in rows] == ["whole", "whole", "half-written"]
        assert rows[2]["problems"] == ["checkpoint-6 is an unfinished upload: it has no fsdp_safe.json"]
    cli("copy", remote_run.out, remote)
    assert [row["action"] for row in rows_of("prune", remote)] == ["delete", "keep", "keep"]
    receipts = [name.partition(".")[0] for name in names_in(remote / ".fsdp_safe-uploads")]
    assert receipts == ["checkpoint-4", "checkpoint-6"]
