"""`on_checkpoint_finished`."""

import contextvars
import threading
import time

import pytest
from transformers import TrainerCallback

from tests.support.faults import assert_all_whole
from tests.support.held_writes import holding_back_writes
from tests.support.hooks import Reader, opened_by
from tests.support.ranks import node, rank, run
from tests.support.training import (
    At,
    CrashAfter,
    CrashError,
    assert_same,
    catch_logs,
    make_trainer,
    names_in,
    reference,
    train,
)
from trainer_fsdp_fix import CheckpointError

pytestmark = pytest.mark.training


@pytest.mark.core
def test_it_runs_beside_training_on_a_checkpoint_that_is_kept_for_it(tmp_path):
    out = tmp_path / "out"

    def job():
        reader = Reader(opened_by("Waiting for Reader.on_checkpoint_finished on checkpoint-3"))
        callbacks = [reader, holding_back_writes(out, until=5)]
        result = train(out, "fsdp2", save_total_limit=1, given={"callbacks": callbacks})
        assert reader.steps == ([3, 6] if rank() == 0 else [])
        return result

    assert_same(run(job), reference(tmp_path / "reference", "fsdp2"), resumed_at=0)
    assert names_in(out) == ["checkpoint-6"]


def test_it_runs_once_on_each_disk_and_its_error_reaches_all_ranks_after_the_next_save(disks):
    class Fails(TrainerCallback):
        def on_checkpoint_finished(self, args, state, control, checkpoint, **kwargs):
            if node() == 1 and state.global_step == 2:
                raise ValueError("no such bucket")

    def job():
        reader = Reader()
        trainer = make_trainer(disks.here(), "fsdp2", save_steps=2, given={"callbacks": [Fails(), reader]})
        trainer.add_callback(At(3, lambda _: wait_until_read(reader)))
        message = r"Fails.on_checkpoint_finished on checkpoint-2 failed: rank 1 on .*ValueError: no such bucket"
        with pytest.raises(CheckpointError, match=message) as caught:
            trainer.train()
        assert isinstance(caught.value.__cause__, ValueError) == (rank() == 1)
        return trainer.state.global_step, reader.steps

    def wait_until_read(reader):
        while not reader.steps:
            time.sleep(0.01)

    assert run(job, **disks.on(0, 1)) == [(4, [2, 4])] * 2
    assert names_in(disks[0]) == ["checkpoint-2", "checkpoint-4"]


def test_an_error_on_the_last_checkpoint_is_raised_once_and_a_second_training_has_its_hooks(tmp_path):
    class FailsOnce(Reader):
        def on_checkpoint_finished(self, *args, **kwargs):
            super().on_checkpoint_finished(*args, **kwargs)
            if len(self.steps) == 1:
                raise SystemExit(3)

    def job():
        reader = FailsOnce(opened_by("Waiting for"))
        trainer = make_trainer(tmp_path, "single", max_steps=3, given={"callbacks": [reader]})
        with pytest.raises(CheckpointError, match="SystemExit"):
            trainer.train()
        trainer.args.max_steps = 6
        trainer.train(resume_from_checkpoint=True)
        return reader.steps

    assert run(job, 1) == [[3, 6]]
    assert_all_whole(tmp_path)


@pytest.mark.parametrize("limit", [1, None])
def test_slow_hooks_are_warned_of_and_hold_training_up_if_they_keep_checkpoints_from_being_deleted(tmp_path, limit):
    def job():
        warnings, reader = catch_logs("WARNING"), Reader(opened_by("Waiting for"))
        trainer = make_trainer(tmp_path, "single", save_steps=1, save_total_limit=limit, given={"callbacks": [reader]})
        read_by_step_4 = []
        trainer.add_callback(At(4, lambda _: read_by_step_4.extend(reader.steps)))
        trainer.add_callback(At(3, lambda _: read_by_step_4.append(reader.gate.is_set())))
        trainer.train()
        assert read_by_step_4[:2] == ([False, 1] if limit else [False])
        assert reader.steps == [1, 2, 3, 4, 5, 6]
        return [line for line in warnings if "faster than they are read" in line]

    ((warning,),) = run(job, 1)
    assert "on checkpoint-1 has not ended at checkpoint-3" in warning


class FailsOnSave(TrainerCallback):
    def on_save(self, args, state, control, **kwargs):
        raise CrashError


@pytest.mark.parametrize(
    ("end", "safe", "steps"),
    [
        ("stop", {"stop_exit_code": 75}, [3, 4]),
        ("error", {}, [3]),
        ("error", {"save_on_error": True}, [3, 4]),
        ("error in on_save", {}, [3]),
    ],
)
def test_every_way_out_of_training_waits_for_the_hooks(tmp_path, end, safe, steps):
    def job():
        reader = Reader(opened_by("Waiting for"))
        stop = At(4, lambda _: (tmp_path / "stop-now").touch())
        ending = {"stop": stop, "error": CrashAfter(4), "error in on_save": FailsOnSave()}[end]
        trainer = make_trainer(tmp_path, "single", safe=safe, given={"callbacks": [reader, ending]})
        with pytest.raises(SystemExit if end == "stop" else CrashError):
            trainer.train()
        return list(reader.steps)

    assert run(job, 1) == [steps]


def test_a_step_is_not_saved_again_while_a_hook_reads_it(tmp_path):
    gate, manifests = threading.Event(), []

    class ReadsManifest(TrainerCallback):
        def on_checkpoint_finished(self, args, state, control, checkpoint, **kwargs):
            gate.wait(40)
            manifests.append((checkpoint / "fsdp_safe.json").read_text())

    def job():
        nonlocal gate
        gate = opened_by("Waiting for")
        trainer = make_trainer(tmp_path, "single", max_steps=3, given={"callbacks": [ReadsManifest()]})
        trainer.add_callback(At(3, lambda _: trainer._save_checkpoint(trainer.model, None)))
        trainer.train()
        assert len(set(manifests)) == 2
        trainer._save_checkpoint(trainer.model, None)  # Outside training, nothing else would wait for the hook.
        assert len(set(manifests)) == 3

    run(job, 1)


def test_it_follows_the_edits_of_on_save_and_sees_the_scripts_context_variables(tmp_path):
    variable, seen = contextvars.ContextVar("run"), []

    class Edits(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            with (tmp_path / "checkpoint-1/config.json").open("a") as config:
                config.write("\n")

        def on_checkpoint_finished(self, args, state, control, checkpoint, **kwargs):
            assert_all_whole(tmp_path)
            seen.append((variable.get(), (checkpoint / "config.json").read_text().endswith("}\n\n")))

    def job():
        variable.set("mine")
        make_trainer(tmp_path, "single", max_steps=1, given={"callbacks": [Edits()]}).train()
        return seen

    assert run(job, 1) == [[("mine", True)]]
