"""`prune`, and what `export` takes from an output folder."""

import json
import os
import shutil
import signal
import sys

import pytest

from tests.support.commands import cli, invoke
from tests.support.faults import assert_all_whole, flip_a_byte
from tests.support.pause import Pause
from tests.support.ranks import launch, run
from tests.support.stock import train_stock
from tests.support.training import assert_opens, assert_same, best_at, names_in, trained

pytestmark = pytest.mark.training

OPTIONS = {"max_steps": 6, "load_best_model_at_end": False}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, trained(folder, "fsdp2", safe={"keep_every": 4}, **best_at(2) | OPTIONS)


@pytest.fixture
def out(tmp_path, saved):
    """Holds steps 1 to 6. The best is step 2, and the next best step 1."""
    return shutil.copytree(saved[0], tmp_path / "out")


def actions(*words):
    return [row["action"] for row in json.loads(cli("prune", *words, "--json"))]


def test_a_dry_run_says_what_prune_then_does(out, saved):
    words = [out, "--save-total-limit", 2, "--keep-best", 2, "--keep-resumable", 2]
    before, expected = sorted(out.rglob("*")), ["thin", "thin", "delete", "thin", "keep", "keep"]
    assert "1 would be deleted and 3 thinned" in cli("prune", *words, "--dry-run")
    assert (actions(*words, "--dry-run"), sorted(out.rglob("*"))) == (expected, before)
    assert actions(*words) == expected
    assert names_in(out) == [f"checkpoint-{step}" for step in (1, 2, 4, 5, 6)]
    assert_all_whole(out)
    assert set(actions(*words)) == {"keep"}
    resumed = trained(out, "fsdp2", resume=out / "checkpoint-5", **best_at(2) | OPTIONS)
    assert_same(resumed, saved[1], resumed_at=5)


def test_a_flipped_byte_in_the_newest_costs_no_good_checkpoint(out):
    flip_a_byte(out / "checkpoint-6/optimizer/rank-00001.safetensors")
    assert actions(out, "--limit", 1) == ["delete", "keep", "delete", "keep", "keep", "keep"]


def test_stocks_folder(tmp_path):
    run(lambda: train_stock(tmp_path, "single", **best_at(2) | OPTIONS) and None, 1)
    assert "Name one with --metric" in cli("prune", tmp_path, "--limit", 1, "--keep-best", 2, status=2)
    cli("prune", tmp_path, "--limit", 1, "--keep-best", 1, "--metric", "score")
    assert names_in(tmp_path) == ["checkpoint-2", "checkpoint-6"]
    (other := tmp_path / "other").mkdir()
    shutil.copytree(tmp_path / "checkpoint-6", other / "checkpoint-9")
    assert "may be different runs" in cli("prune", tmp_path, other, "--limit", 1, status=2)


def test_the_folders_of_two_nodes(tmp_path, out):
    other = shutil.copytree(out, tmp_path / "other")
    cli("prune", out, other, "--limit", 1)
    assert names_in(out) == names_in(other) == ["checkpoint-2", "checkpoint-4", "checkpoint-6"]


def test_misuse_deletes_nothing(out):
    assert "Give --save-total-limit" in cli("prune", out, status=2)
    assert "Name the output folder" in cli("prune", out / "checkpoint-1", "--limit", 1, status=2)
    cli("prune", out, "--limit", 0, status=2)
    claim = out / f".fsdp_safe-writer-{'0' * 16}"
    claim.mkdir()
    (claim / ".fsdp_safe-owner").write_text("another-machine 1 1")
    assert "add --force" in cli("prune", out, "--limit", 1, status=2)
    assert len(list(out.glob("checkpoint-*"))) == 6
    assert actions(out, "--limit", 1, "--force").count("delete") == 3


def test_export_of_the_best(tmp_path, out):
    cli("export", out, tmp_path / "best", "--best")
    assert_opens(tmp_path / "best", trained(tmp_path / "short", "fsdp2", stop=2, **best_at(2) | OPTIONS)[0].logits)
    flip_a_byte(out / "checkpoint-2/model.safetensors")
    assert "checkpoint-2 has no whole weights" in cli("export", out, tmp_path / "none", "--best", status=1)
    assert "Name the output folder" in cli("export", out / "checkpoint-1", tmp_path / "none", "--best", status=2)


def test_export_of_an_older_checkpoint_cannot_be_missed(tmp_path, out):
    flip_a_byte(out / "checkpoint-6/model.safetensors")
    lines = cli("export", out, tmp_path / "model").splitlines()
    assert lines[0].startswith("Warning: checkpoint-6") and "NOT the newest" in lines[-1]
    report = json.loads(cli("export", out, tmp_path / "other", "--json"))
    assert (report["checkpoint"], report["skipped"]) == ("checkpoint-5", ["checkpoint-6 has no whole weights."])


def test_the_next_export_clears_a_killed_one_and_leaves_a_running_one(tmp_path, out, saved):
    exports, pause = tmp_path / "exports", Pause(tmp_path)

    def killed():
        sys.addaudithook(lambda event, _: event == "os.rename" and os.kill(os.getpid(), signal.SIGKILL))
        invoke("export", out, exports / "killed")

    def running():
        pause.before("open", "running/model.safetensors")
        return invoke("export", out, exports / "running")[0]

    assert launch(killed, 1)[0].error == "died"
    assert len(names_in(exports)) == 1
    (outcome,), _ = pause.run(running, lambda: cli("export", out, exports / "next"), ranks=1)
    assert (outcome.value, names_in(exports)) == (0, ["next", "running"])
    assert_opens(exports / "running", saved[1][0].logits)


def test_an_escape_in_a_name_stays_text(tmp_path, out):
    odd = (out / "checkpoint-6").rename(tmp_path / "odd\x1b[2J\x07\nname")
    flip_a_byte(odd / "scheduler.pt")
    texts = [
        cli("inspect", odd),
        cli("verify", odd, status=1),
        cli("prune", odd, "--limit", 1, status=2),
        cli("export", odd, odd, status=2),
        cli("export", odd, tmp_path / "model"),
    ]
    assert all("odd\\x1b[2J\\x07\\nname" in text and "\x07" not in text for text in texts), texts
