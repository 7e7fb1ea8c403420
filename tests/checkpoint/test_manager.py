"""`CheckpointManager` with plain torch objects, and no trainer or accelerator."""

import dataclasses
import json

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from tests.support.faults import flip_a_byte
from tests.support.ranks import failure, rank, run
from trainer_fsdp_fix import CheckpointError, DamagedCheckpointError, OptimizerMismatchError, enable_cpu_sharding
from trainer_fsdp_fix.backends.detect import backend_of, live_optimizer
from trainer_fsdp_fix.checkpoint.catalog.retention import Retention
from trainer_fsdp_fix.checkpoint.manager import CheckpointManager, SaveOptions
from trainer_fsdp_fix.checkpoint.save.writes import BytesWrite
from trainer_fsdp_fix.checkpoint.state.item import StatefulItem
from trainer_fsdp_fix.checkpoint.state.model_weights import ModelWeights
from trainer_fsdp_fix.checkpoint.state.module_state import ModuleState
from trainer_fsdp_fix.checkpoint.state.optimizer import OptimizerState
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.registry import job_ranks

INPUTS = torch.linspace(-1, 1, 10).view(2, 5)


@dataclasses.dataclass
class Counter(StatefulItem):
    """An item of the test's own."""

    count: int = 0

    def writes(self, ranks):
        return [BytesWrite.pickled("counter.pt", self.count, "the counter")] if ranks.is_main else []

    def prepare_load(self, source):
        saved = source.read_state("counter.pt")
        return lambda: setattr(self, "count", saved)


class Training:
    def __init__(self, seed=0, kind=torch.optim.AdamW, sharded=False):
        torch.manual_seed(seed)
        self.model, self.counter = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)), Counter()
        if sharded:
            fully_shard(self.model)
        self.optimizer = kind(self.model.parameters(), lr=0.1)

    def items(self):
        live = live_optimizer(self.optimizer, {"": self.model})
        return [ModelWeights("model", backend_of(self.model)), OptimizerState("optimizer", live), self.counter]

    def steps(self, count):
        """Return the model's outputs after some more steps."""
        for _ in range(count):
            self.optimizer.zero_grad()
            self.model(INPUTS).square().sum().backward()
            self.optimizer.step()
            self.counter.count += 1
        with torch.no_grad():
            return self.model(INPUTS)


@pytest.fixture
def manager():
    return CheckpointManager(Ranks())


def test_what_two_ranks_save_goes_on_in_one_process(tmp_path, manager):
    def job():
        enable_cpu_sharding()
        dist.init_process_group("gloo")
        training = Training(sharded=True)
        assert all(
            isinstance(param, DTensor) and len(param.to_local()) < len(param) for param in training.model.parameters()
        )
        training.steps(2)
        CheckpointManager(job_ranks(30)).save(tmp_path / "checkpoint-2", training.items())

    run(job)
    resumed = Training(seed=1)
    manager.load(manager.open(tmp_path / "checkpoint-2"), resumed.items())
    torch.testing.assert_close(resumed.steps(2), Training().steps(4))
    assert resumed.counter.count == 4


def test_a_background_save_holds_the_state_at_its_start(tmp_path, manager):
    training = Training()
    saved = training.steps(2)
    manager.save(tmp_path / "checkpoint-2", training.items(), SaveOptions(background=Ranks()))
    later = training.steps(2)
    assert manager.take_timing() is None
    manager.wait()
    assert manager.take_timing().size == manager.last.manifest.size
    resumed = Training(seed=1)
    manager.load(manager.latest(tmp_path).checkpoint, resumed.items())
    assert torch.equal(resumed.steps(0), saved)
    assert torch.equal(resumed.steps(2), later)


def test_no_item_is_restored_unless_all_fit(tmp_path, manager):
    training = Training()
    training.steps(1)
    manager.save(tmp_path / "checkpoint-1", training.items())
    other = Training(seed=1, kind=torch.optim.SGD)
    before = other.steps(0)
    with pytest.raises(OptimizerMismatchError, match="saved with AdamW"):
        manager.load(manager.open(tmp_path / "checkpoint-1"), other.items())
    assert torch.equal(other.steps(0), before)


def test_a_load_leaves_the_manifest_as_it_was(tmp_path, manager):
    training = Training()
    training.steps(1)
    manager.save(tmp_path / "checkpoint-1", training.items())
    checkpoint = manager.open(tmp_path / "checkpoint-1")
    manager.load(checkpoint, Training(seed=1).items())
    assert checkpoint.source.manifest == manager.open(tmp_path / "checkpoint-1").source.manifest


def test_a_block_that_raises_leaves_nothing_and_names_the_last_checkpoint(tmp_path, manager):
    manager.save(tmp_path / "checkpoint-1", [Counter(1)])
    with (
        pytest.raises(CheckpointError, match=r"(?s)ZeroDivisionError.*checkpoint-1 is intact"),
        manager.saving(tmp_path / "checkpoint-2") as pending,
    ):
        pending.add([Counter(2)])
        raise ZeroDivisionError
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-1"]


def test_files_that_other_code_writes_are_checksummed(tmp_path, manager):
    with manager.saving(tmp_path / "checkpoint-1") as pending:
        (pending.folder / "notes.txt").write_text("a callback's file")
    assert list(json.loads((tmp_path / "checkpoint-1/fsdp_safe.json").read_text())["files"]) == ["notes.txt"]
    flip_a_byte(tmp_path / "checkpoint-1/notes.txt")
    with pytest.raises(DamagedCheckpointError, match=r"notes\.txt"):
        manager.open(tmp_path / "checkpoint-1")


def test_a_checkpoint_that_latest_passed_over_does_not_push_a_good_one_out(tmp_path, manager):
    for step in (1, 2):
        manager.save(tmp_path / f"checkpoint-{step}", [Counter(step)])
    flip_a_byte(tmp_path / "checkpoint-2/counter.pt")
    checkpoint, damaged, _ = manager.latest(tmp_path)
    assert (checkpoint.folder.name, list(damaged)) == ("checkpoint-1", ["checkpoint-2"])
    manager.start(checkpoint)
    with manager.saving(tmp_path / "checkpoint-3") as pending:
        pending.add([Counter(3)])
        pending.retention = Retention(2)
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-3"]
    assert len(list(tmp_path.glob("damaged-checkpoint-2*"))) == 1


def test_a_plan_is_data_and_is_kept_until_a_shape_changes(tmp_path, manager):
    training = Training()
    training.steps(1)
    first, second = (manager.planner.plan(training.items(), writers=[0]) for _ in range(2))
    assert [file.path for tensors in first.tensors for file in tensors.plan.files] == [
        "model_state/rank-00000.safetensors",
        "optimizer/rank-00000.safetensors",
    ]
    assert [file.path for file in first.small_files] == ["optimizer/state.pt", "counter.pt"]
    assert second.tensors[0].plan is first.tensors[0].plan
    training.model[2] = nn.Linear(7, 4)
    (changed,) = manager.planner.plan([ModelWeights("model", backend_of(training.model))], writers=[0]).tensors
    assert changed.plan is not first.tensors[0].plan


def test_a_save_in_place_can_put_a_folder_where_the_last_one_had_a_file(tmp_path, manager):
    for path in ("ema", "ema/weights"):
        with manager.saving(tmp_path, SaveOptions(in_place=True)) as pending:
            pending.add_write(BytesWrite(path, b"data"))
    assert list(manager.open(tmp_path).source.files.locations) == ["ema/weights"]


def test_a_buffer_that_only_one_rank_has_is_named(tmp_path):
    def job():
        dist.init_process_group("gloo")
        model = nn.Linear(2, 2)
        if rank() == 1:
            model.register_buffer("cache", torch.ones(2))
        backend = backend_of(model)
        items = [ModelWeights("model", backend), ModuleState("model", backend, backend.weights())]
        CheckpointManager(job_ranks(30)).save(tmp_path / "checkpoint-1", items)

    assert "cache exists on rank 1 and not on rank 0" in failure(job)
