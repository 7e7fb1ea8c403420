"""SIGKILL before each change to the disk that a save, a commit or a pruning makes."""

import re
import shutil
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from tests.support.faults import assert_all_whole, watch_changes
from tests.support.ranks import launch, rank, run
from trainer_fsdp_fix.checkpoint.catalog.entry import Status
from trainer_fsdp_fix.checkpoint.catalog.retention import Retention
from trainer_fsdp_fix.checkpoint.load.reader import Load, Reader
from trainer_fsdp_fix.checkpoint.manager import CheckpointManager, SaveOptions
from trainer_fsdp_fix.checkpoint.save.writes import SliceEntry, TensorFile, TensorWrite
from trainer_fsdp_fix.distributed.registry import job_ranks
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import LocalShard, TensorKey, TensorSpec

SPEC = TensorSpec(torch.float32, (4,))
KEYS = (TensorKey("model", "weight"), TensorKey("model", "weight", "moment"))


def connect(copies=2):
    dist.init_process_group("gloo")
    job_ranks(30).barrier("connected")
    return CheckpointManager(job_ranks(30), copy_count=copies)


def shards(value):
    return [LocalShard(key, SPEC, Region.at(2 * rank(), 2), torch.full((2,), float(value))) for key in KEYS]


def save(manager, folder, value, **options):
    with manager.saving(folder, SaveOptions(**options)) as pending:
        public = [TensorFile("model.safetensors", (SliceEntry.whole("weight", SPEC, KEYS[0]),))]
        pending.add_write(TensorWrite("model", shards(value), public, "rank-*.safetensors"))


def values_in(checkpoint):
    loaded, source = shards(0), checkpoint.source
    Reader(source.files).load(Load(shard, source.tensors[shard.key]) for shard in loaded)
    return {value for shard in loaded for value in shard.data.tolist()}


def resume(manager, root):
    with manager.folders.owning(root):
        checkpoint, damaged, _ = manager.latest(root)
        manager.start(checkpoint)
        save(manager, root / "checkpoint-9", 9)
    assert not damaged
    return values_in(checkpoint)


def after_each_kill(disks, order, victim, change, read):
    """Run `change` on the disks as they are now, once for each moment at which the victim can die, and then `read`.

    `read(manager, folder)` must find the new values if any disk had the new manifest, and the old ones if not. Just
    after the commit barrier, that depends on whether the survivor saw the barrier or the death first, so one kill says
    nothing about the next. Returns the folders that the kills left, as `read` has left them.
    """
    # Ranks on one disk race to make each folder, which would shift the later moments from run to run.
    ignore = ["os.mkdir"] if len(set(order)) < len(order) else []

    def job(moment):
        manager = connect()
        seen = watch_changes(moment if rank() == victim else None, ignore)
        change(manager)
        return len(seen)

    def reset():
        for index in set(order):
            shutil.rmtree(disks[index])
            shutil.copytree(disks[f"start-{index}"], disks[index], dirs_exist_ok=True)

    def manifests():
        return {path.read_bytes() for index in order for path in disks[index].rglob("fsdp_safe.json")}

    before = manifests()
    for index in set(order):
        shutil.copytree(disks[index], disks[f"start-{index}"], dirs_exist_ok=True)
    moments = run(lambda: job(None), **disks.on(*order))[victim]
    assert moments > 10
    expected = []
    for moment in range(moments):
        reset()
        outcomes = launch(lambda moment=moment: job(moment), **disks.on(*order))
        assert outcomes[victim].error == "died"
        assert outcomes[1 - victim].error is None or outcomes[1 - victim].error.startswith("CheckpointError")
        is_committed = bool(manifests() - before)
        if re.search(r"^os\.rename .*/fsdp_safe\.json$", outcomes[victim].log, re.MULTILINE):
            assert is_committed, "the victim had written its manifest"
        expected.append({2 if is_committed else 1})
        for index in set(order):
            assert_all_whole(disks[index])
            disks[index].rename(disks[f"killed-{index}"] / str(moment))
    assert {1} in expected and {2} in expected

    def read_all():
        manager = connect()
        return [read(manager, disks.here() / str(moment)) for moment in range(moments)]

    assert run(read_all, **disks.on(*(f"killed-{index}" for index in order))) == [expected, expected]
    return {index: list(disks[f"killed-{index}"].iterdir()) for index in order}


@pytest.mark.parametrize(
    ("order", "victim", "name"),
    [
        ((0, 1), 0, "checkpoint-2"),
        pytest.param((0, 1), 1, "checkpoint-2", marks=pytest.mark.slow),
        ((0, 0), 0, "checkpoint-1"),
    ],
    ids=["main node", "other node", "same step again on a shared disk"],
)
@pytest.mark.slow_cases("same step again on a shared disk")
def test_save_commit_and_pruning(disks, order, victim, name):
    def change(manager):
        with manager.folders.owning(disks.here()):
            manager.start(manager.open(disks.here() / "checkpoint-1"))
            save(manager, disks.here() / name, 2)
            manager.prune(Retention(1))

    run(lambda: save(connect(), disks.here() / "checkpoint-1", 1), **disks.on(*order))
    for folders in after_each_kill(disks, order, victim, change, resume).values():
        assert not [path for folder in folders for path in folder.glob(".*")]


def test_saving_into_a_folder_that_exists(disks):
    def load(manager, folder):
        return values_in(manager.open(folder))

    (disks[1] / "notes.txt").write_text("mine")
    run(lambda: save(connect(), disks.here(), 1, in_place=True), **disks.on(0, 1))
    left = after_each_kill(disks, (0, 1), 1, lambda manager: save(manager, disks.here(), 2, in_place=True), load)
    assert {(folder / "notes.txt").read_text() for folder in left[1]} == {"mine"}


def test_a_node_that_does_not_see_the_commit_barrier_pass_keeps_its_files(disks):
    def job():
        manager = connect(copies=1)
        ranks, barrier = manager.ranks, manager.ranks.barrier

        def barrier_that_breaks(label):
            barrier(label)
            if label == "files durable" and rank() == 1:
                with ranks.connection():
                    raise RuntimeError("Connection reset by peer")

        ranks.barrier = barrier_that_breaks
        save(manager, disks.here() / "checkpoint-1", 1)

    assert all("lost contact" in outcome.error for outcome in launch(job, **disks.on(0, 1)))
    assert run(lambda: resume(connect(), disks.here()), **disks.on(0, 1)) == [{1}, {1}]


def test_thinning_leaves_whole_weights_wherever_it_is_killed_and_is_finished_later(disks):
    moment = TensorKey("optimizer", "weight", "moment")

    def save_with_optimizer(manager, root, step):
        with manager.saving(root / f"checkpoint-{step}") as pending:
            weight, state = shards(step)
            pending.add_write(TensorWrite("model", [weight], rank_files="model_state/rank-*.safetensors"))
            pending.add_write(
                TensorWrite("optimizer", [replace(state, key=moment)], (), "optimizer/rank-*.safetensors")
            )

    def thin(name, die_at):
        manager = connect()
        for step in (1, 2):
            save_with_optimizer(manager, disks.here() / name, step)
        seen = watch_changes(die_at if rank() == 0 else None)
        manager.prune(Retention(keep_resumable=1))
        return len(seen)

    def go_on(manager, root):
        with manager.folders.owning(root):
            statuses = [entry.status for entry in manager.folders.at(root).catalog.scan(manager.ranks).values()]
            assert set(statuses) <= {Status.WHOLE, Status.WEIGHTS_ONLY} and len(statuses) == 2
            manager.start(manager.latest(root).checkpoint)
            assert manager.folders.job.origin.status is Status.WHOLE
            save_with_optimizer(manager, root, 3)
            manager.prune(Retention(keep_resumable=1))

    def go_on_everywhere():
        manager = connect()
        for die_at in range(moments):
            go_on(manager, disks.here() / str(die_at))

    moments = run(lambda: thin("whole", None), **disks.on(0, 1))[0]
    for die_at in range(moments):
        assert launch(lambda die_at=die_at: thin(str(die_at), die_at), **disks.on(0, 1))[0].error == "died"
    run(go_on_everywhere, **disks.on(0, 1))
    for root in (disks[index] / str(die_at) for index in (0, 1) for die_at in range(moments)):
        assert_all_whole(root)
        assert [path.parent.name for path in root.glob("*/optimizer")] == ["checkpoint-3"]
