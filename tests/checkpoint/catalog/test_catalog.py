"""What the catalog says of folders, and what it costs to ask."""

import errno
import json
import os
import shutil
import sys

import pytest
import torch
from torch import nn

from tests.support.faults import DAMAGES, fail_to_open
from tests.support.ranks import run
from trainer_fsdp_fix import CheckpointError, UnreadableCheckpointError
from trainer_fsdp_fix.backends.detect import backend_of, live_optimizer
from trainer_fsdp_fix.checkpoint.catalog.catalog import Catalog
from trainer_fsdp_fix.checkpoint.catalog.entry import Status
from trainer_fsdp_fix.checkpoint.catalog.naming import Naming
from trainer_fsdp_fix.checkpoint.catalog.retention import Retention
from trainer_fsdp_fix.checkpoint.manager import CheckpointManager, SaveOptions
from trainer_fsdp_fix.checkpoint.state.model_weights import ModelWeights
from trainer_fsdp_fix.checkpoint.state.optimizer import OptimizerState
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.formats import manifest

IN_PLACE = SaveOptions(in_place=True)


def save(manager, folder, model=None, **retention):
    model = model or nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    optimizer.step()
    with manager.saving(folder) as pending:
        live = live_optimizer(optimizer, {"": model})
        pending.add([ModelWeights("model", backend_of(model)), OptimizerState("optimizer", live)])
        pending.retention = Retention(**retention)


def scan(*roots):
    return Catalog({str(root): root for root in roots}, Naming.STEPS).scan(Ranks())


@pytest.fixture
def manager():
    return CheckpointManager(Ranks())


@pytest.mark.parametrize(
    ("change", "status"),
    [
        (lambda folder: None, Status.WHOLE),
        (lambda folder: shutil.rmtree(folder / "optimizer"), Status.WEIGHTS_ONLY),
        (lambda folder: (folder / "optimizer/rank-00000.safetensors").unlink(), Status.WEIGHTS_ONLY),
        (lambda folder: (folder / "optimizer/state.pt").unlink(), Status.CORRUPT),
        (lambda folder: DAMAGES["truncate"](folder / "optimizer/rank-00000.safetensors"), Status.CORRUPT),
        (lambda folder: [shutil.rmtree(folder / name) for name in ("optimizer", "model_state")], Status.CORRUPT),
        (lambda folder: DAMAGES["truncate"](folder / "fsdp_safe.json"), Status.CORRUPT),
        (lambda folder: (folder / "fsdp_safe.json").unlink(), Status.CORRUPT),
        (lambda folder: (folder / "fsdp_safe.json").write_text('{"format": 3}'), Status.NEWER),
    ],
)
def test_statuses(tmp_path, manager, change, status):
    save(manager, tmp_path / "checkpoint-1")
    change(tmp_path / "checkpoint-1")
    assert scan(tmp_path)["checkpoint-1"].status is status


def test_other_programs_folders_and_other_names(tmp_path):
    for path in (
        "checkpoint-1/trainer_state.json",
        "checkpoint-1/optimizer.pt",
        "checkpoint-2/trainer_state.json",
        "checkpoint-3/model.safetensors",
        "checkpoint-4",
        "checkpoint-5-old/trainer_state.json",
        "damaged-checkpoint-6-01234567/trainer_state.json",
    ):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).touch()
    statuses = {entry.number: entry.status for entry in scan(tmp_path, tmp_path / "absent").values()}
    assert statuses == {1: Status.WHOLE, 2: Status.WEIGHTS_ONLY, 3: Status.INCOMPLETE}


def test_disks_with_unrelated_runs_under_one_name(tmp_path):
    for disk in ("a", "b"):
        save(CheckpointManager(Ranks()), tmp_path / disk / "checkpoint-1")
    assert scan(tmp_path / "a", tmp_path / "b")["checkpoint-1"].status is Status.AMBIGUOUS
    shutil.copytree(tmp_path / "a", tmp_path / "was away")
    save(later := CheckpointManager(Ranks()), tmp_path / "a/checkpoint-1")
    entry = scan(tmp_path / "was away", tmp_path / "a")["checkpoint-1"]
    assert (entry.status, entry.save_id) == (Status.WHOLE, later.last.manifest.save_id)


@pytest.mark.parametrize("times", [1, None], ids=["once", "for good"])
def test_a_read_error_while_pruning_is_retried_and_then_raised(tmp_path, times):
    def job():
        manager = CheckpointManager(Ranks())
        for step in (1, 2):
            save(manager, tmp_path / f"checkpoint-{step}", limit=2)
        fail_to_open("checkpoint-2/fsdp_safe.json", errno.ESTALE, times)
        try:
            save(manager, tmp_path / "checkpoint-3", limit=2)
        except UnreadableCheckpointError as error:
            return str(error)

    (error,) = run(job, 1)
    assert sorted(os.listdir(tmp_path)) == [f"checkpoint-{step}" for step in ((2, 3) if times else (1, 2, 3))]
    assert error is None if times else "Stale file handle" in error


def test_a_resume_does_not_pass_over_a_file_that_cannot_be_read(tmp_path, manager):
    for step in (1, 2):
        save(manager, tmp_path / f"checkpoint-{step}")

    def job():
        fail_to_open("checkpoint-2/model_state/rank-00000.safetensors", errno.EIO)
        with pytest.raises(UnreadableCheckpointError, match="Input/output error"):
            CheckpointManager(Ranks()).latest(tmp_path)

    run(job, 1)
    assert manager.latest(tmp_path).checkpoint.folder.name == "checkpoint-2"


@pytest.mark.parametrize(
    "retention", [{}, {"limit": 2, "keep_every": 2}, {"limit": 10}, {"keep_resumable": 1}], ids=str
)
def test_a_save_opens_as_many_files_beside_many_checkpoints_as_beside_few(tmp_path, retention):
    def job():
        manager, opened, counts = CheckpointManager(Ranks()), [], {}
        sys.addaudithook(lambda event, arguments: event in ("open", "os.scandir") and opened.append(arguments[0]))
        for step in range(1, 41):
            opened.clear()
            save(manager, tmp_path / f"checkpoint-{step}", **retention)
            counts[step] = len(opened)
        return counts

    (counts,) = run(job, 1)
    assert counts[40] == counts[20]


def test_pruning_looks_again_at_the_checkpoint_that_stands_in_for_what_it_deletes(tmp_path, manager):
    diverged = nn.Linear(2, 2)
    diverged.bias.data.fill_(torch.nan)
    for step, model in enumerate([None, None, diverged], 1):
        save(manager, tmp_path / f"checkpoint-{step}", model)
    manager.folders.at(tmp_path).catalog.scan(manager.ranks)
    shutil.rmtree(tmp_path / "checkpoint-2/optimizer")
    save(manager, tmp_path / "checkpoint-4", diverged, limit=1)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-1", "checkpoint-2", "checkpoint-4"]


def test_a_lineage_does_not_grow_with_the_number_of_restarts(tmp_path):
    for step in range(1, 45):
        manager = CheckpointManager(Ranks())
        manager.start(manager.latest(tmp_path).checkpoint)
        save(manager, tmp_path / f"checkpoint-{step}", limit=1, best=1)
    lineage = json.loads((tmp_path / "checkpoint-44/fsdp_safe.json").read_text())["lineage"]
    assert len(lineage["earlier_jobs"]) < 35
    assert [entry.number for entry in manager.latest(tmp_path).history.line] == [44, 1]


def test_a_stranger_in_the_folder_is_never_taken_for_the_newest(tmp_path, manager):
    save(manager, tmp_path / "out/checkpoint-1")
    for step in (8, 9):
        save(CheckpointManager(Ranks()), tmp_path / f"other/checkpoint-{step}")
    (tmp_path / "other/checkpoint-9").rename(tmp_path / "out/checkpoint-9")
    with pytest.raises(CheckpointError, match="come from different runs"):
        CheckpointManager(Ranks()).latest(tmp_path / "out")


@pytest.mark.parametrize(("value", "finite"), [(-torch.inf, True), (torch.nan, False)])
def test_a_buffer_may_hold_an_infinity_but_no_nan(tmp_path, manager, value, finite):
    model = nn.Linear(2, 2)
    model.register_buffer("bias_of_attention", torch.tensor([0, value]))
    save(manager, tmp_path / "checkpoint-1", model)
    assert manifest.read_summary(tmp_path / "checkpoint-1").finite is finite


def continuing(folder):
    manager = CheckpointManager(Ranks())
    manager.start(manager.open(folder))
    return manager


def test_experiments_that_start_from_one_checkpoint_are_different_runs(tmp_path, manager):
    save(manager, tmp_path / "base/checkpoint-1")
    for name in ("a/checkpoint-2", "a/checkpoint-2", "b/checkpoint-5"):
        save(continuing(tmp_path / "base/checkpoint-1"), tmp_path / name)
    assert [entry.is_displaced for entry in manager.folders.history(tmp_path / "a").entries] == [False, True]
    (tmp_path / "b/checkpoint-5").rename(tmp_path / "a/checkpoint-5")
    with pytest.raises(CheckpointError, match="come from different runs"):
        manager.latest(tmp_path / "a")


def test_folders_that_a_loop_numbers_itself_are_ordered_too(tmp_path):
    for origin, steps in ((None, (10, 20)), (20, (30, 40)), (10, (15,))):
        manager = continuing(tmp_path / f"checkpoint-{origin}") if origin else CheckpointManager(Ranks())
        for step in steps:
            manager.save(
                tmp_path / f"checkpoint-{step}", [ModelWeights("model", backend_of(nn.Linear(2, 2)))], IN_PLACE
            )
    assert [entry.number for entry in manager.folders.history(tmp_path).line] == [15, 10]


def test_a_fresh_start_prunes_nothing_for_a_checkpoint_that_it_cannot_read(tmp_path, manager):
    for step in (5, 6):
        save(manager, tmp_path / f"checkpoint-{step}")

    def job():
        fail_to_open("checkpoint-6/model_state/rank-00000.safetensors", errno.EIO)
        with pytest.raises(UnreadableCheckpointError, match="Input/output error"):
            save(CheckpointManager(Ranks()), tmp_path / "checkpoint-1", limit=1)

    run(job, 1)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-5", "checkpoint-6"]
