"""The late part of a snapshot overlaps the next step, and nothing from after the save gets into the checkpoint."""

import threading

import pytest
import torch
import torch.distributed as dist
from transformers import TrainerCallback

from tests.support import models
from tests.support.backends import shape_of
from tests.support.ranks import failure, rank, run
from tests.support.training import At, assert_opens, make_trainer
from trainer_fsdp_fix.backends.dtensor import local
from trainer_fsdp_fix.checkpoint.save.host_buffer import HostBuffer
from trainer_fsdp_fix.formats import manifest
from trainer_fsdp_fix.hf import compat

pytestmark = pytest.mark.training

SCHEDULE_FREE = {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant"}


def in_background():
    return threading.current_thread() is not threading.main_thread()


def hold_up_late_copies(until):
    """Returns a list that gets an entry for each copy that the background thread has made."""
    fill, late = HostBuffer.fill, []

    def slow(buffer, tensors):
        if in_background():
            assert until()
            late.append(len(tensors))
        fill(buffer, tensors)

    HostBuffer.fill = slow
    return late


def save_blocking(trainer, name):
    """Saves this step at once, as the measure for the scheduled save that follows."""
    trainer._save_checkpoint(trainer.model_wrapped, None)
    root = trainer._fsdp_safe.context.output_dir.root
    if rank() == 0:
        (root / f"checkpoint-{trainer.state.global_step}").rename(root / name)
    if dist.is_initialized():
        dist.barrier()


def assert_same_tensors(folder, expected):
    first, second = ({p: f.digest for p, f in manifest.read(one).files.items()} for one in (folder, expected))
    paths = [path for path in second if path.endswith((".safetensors", "state.pt"))]
    assert len(paths) >= 3 and [first[path] for path in paths] == [second[path] for path in paths]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "optimizer"),
    [
        pytest.param("fsdp2", "adamw", marks=pytest.mark.core),
        *((backend, "adamw") for backend in ("fsdp1", "fsdp1-flat", "ddp", "zero2", "zero3")),
        *((backend, "schedule-free") for backend in ("fsdp1", "fsdp2", "zero2")),
    ],
)
def test_edits_and_an_evaluation_straight_after_the_save_do_not_leak_into_a_slow_copy(tmp_path, backend, optimizer):
    if optimizer == "schedule-free":
        pytest.importorskip("schedulefree")

    def job():
        edited, slots, logits = threading.Event(), [], []
        late = hold_up_late_copies(lambda: edited.wait(30))

        class Meddles(TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                if state.global_step == 3:  # It keeps its own references, and goes through `.data`.
                    by_param = compat.bare_optimizer(trainer.optimizer)
                    by_param = getattr(by_param, "optimizer", by_param).state.values()
                    slots.extend(local(one["exp_avg_sq"]).data for one in by_param if one)
                    logits.append(models.logits_of(trainer.model_wrapped))
                    save_blocking(trainer, "expected")

            def on_step_begin(self, args, state, control, **kwargs):
                if state.global_step == 3:
                    trainer.evaluate(models.rows(2))
                    for tensor in (*slots, *(one.data for one in trainer._fsdp_safe.context.model().weights)):
                        tensor.add_(1)
                    edited.set()

        options = {"max_steps": 4, "per_device_train_batch_size": 1, "given": {"callbacks": [Meddles()]}}
        trainer = make_trainer(tmp_path, backend, **options, **SCHEDULE_FREE if optimizer == "schedule-free" else {})
        trainer.train()
        assert late and slots
        return logits[0]

    logits = run(job, **shape_of(backend))[0]
    assert_same_tensors(tmp_path / "checkpoint-3", tmp_path / "expected")
    assert_opens(tmp_path / "checkpoint-3", logits)


@pytest.mark.parametrize(("backend", "options"), [("fsdp2", SCHEDULE_FREE), ("zero2", {})])
def test_the_next_step_waits_for_a_slow_copy_and_that_counts_as_stall(tmp_path, backend, options):
    def job():
        late = hold_up_late_copies(lambda: not threading.Event().wait(0.5 * (not late)))
        addresses = []

        def note(_):
            bare = compat.bare_optimizer(trainer.optimizer)
            states = getattr(bare, "optimizer", bare).state.values()
            addresses.append([local(one["exp_avg_sq"]).data_ptr() for one in states if one])

        callbacks = [At(3, lambda _: save_blocking(trainer, "expected")), At(3, note), At(4, note)]
        callbacks.append(At(4, lambda _: addresses.append(list(late))))
        batch = {"max_steps": 4, "per_device_train_batch_size": 1}
        trainer = make_trainer(tmp_path, backend, given={"callbacks": callbacks}, **batch, **options)
        trainer.train()
        before, after, copied_by_then = addresses
        assert copied_by_then and before == after  # A write before the copy would have moved the state.

    run(job)
    assert_same_tensors(tmp_path / "checkpoint-3", tmp_path / "expected")


def test_state_that_a_cuda_graph_may_write_is_copied_at_once(tmp_path):
    def job():
        late = hold_up_late_copies(lambda: True)

        def set_capturable(value):  # torch's step refuses it on a CPU.
            return lambda _: compat.bare_optimizer(trainer.optimizer).param_groups[0].update(capturable=value)

        trainer = make_trainer(tmp_path, "fsdp2", max_steps=3, given={"callbacks": [At(3, set_capturable(True))]})
        trainer.train()
        return late

    assert run(job) == [[], []]


def test_a_late_copy_that_fails_on_one_rank_commits_nothing_and_raises_on_all(tmp_path):
    def job():
        fill = HostBuffer.fill

        def fails(buffer, tensors):
            if rank() == 1 and trainer.state.global_step > 3 and buffer.shards[0].key.item == "optimizer":
                raise torch.OutOfMemoryError("no room")
            fill(buffer, tensors)

        HostBuffer.fill = fails
        trainer = make_trainer(tmp_path, "fsdp2", max_steps=7)
        trainer.train()

    error = failure(job)
    assert "no room" in error and "checkpoint-3 is intact" in error
    assert [folder.name for folder in tmp_path.glob("checkpoint-*")] == ["checkpoint-3"]
