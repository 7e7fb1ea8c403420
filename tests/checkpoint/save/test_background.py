"""Saves in the background."""

import threading
import time

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.faults import before_each_write
from tests.support.ranks import rank, run
from tests.support.training import At, assert_same, make_trainer, names_in, train, trained

pytestmark = pytest.mark.training


@pytest.mark.core
@pytest.mark.parametrize("backend", ["fsdp2", "zero3"])
def test_steps_during_the_write_do_not_leak_in_and_it_ends_by_itself(tmp_path, backend):
    def job():
        go = threading.Event()
        before_each_write(go.wait)

        def release(_):
            assert not (tmp_path / "checkpoint-3").exists()
            torch.distributed.barrier()
            go.set()
            while not (tmp_path / "checkpoint-3").exists():  # With no further step or save to push it.
                time.sleep(0.01)

        return train(tmp_path, backend, given={"callbacks": [At(5, release)]})

    whole = run(job)
    assert_same(trained(tmp_path, backend, resume=tmp_path / "checkpoint-3"), whole, resumed_at=3)


def test_a_failure_is_raised_on_all_ranks_at_the_same_step(tmp_path):
    def job():
        before_each_write(lambda: 1 / (1 - rank()))
        trainer = make_trainer(tmp_path, "fsdp2", max_steps=900, save_strategy="no")
        trainer.add_callback(At(1, lambda control: setattr(control, "should_save", True)))
        with pytest.raises(RuntimeError, match=r"checkpoint-1: rank 1 on .* ZeroDivisionError"):
            trainer.train()
        return trainer.state.global_step

    first, second = run(job)
    assert first == second < 900


def test_the_interpreter_waits_before_it_exits(tmp_path):
    def job():
        leaving = threading.Event()
        before_each_write(lambda: (leaving.wait(), time.sleep(0.5)))
        trainer = make_trainer(tmp_path, "single", max_steps=1, save_strategy="no")
        trainer.train()
        with trainer._fsdp_safe.checkpointer.scheduled():
            trainer._save_checkpoint(trainer.model, None)
        assert not (tmp_path / "checkpoint-1").exists()
        leaving.set()
        threading._shutdown()  # What Python does on its way out. A forked rank leaves by `_exit`, which does not.

    run(job, 1)
    assert names_in(tmp_path) == ["checkpoint-1"]


def test_tensorboard_gets_stall_duration_and_size(tmp_path):
    trained(tmp_path, "single", report_to=["tensorboard"])
    (events,) = tmp_path.rglob("events.out.*")
    log = EventAccumulator(str(events)).Reload()
    stall, seconds, size = (
        log.Scalars(f"train/checkpoint_{name}")[-1].value for name in ("stall_seconds", "seconds", "bytes")
    )
    assert 0 < stall < seconds
    on_disk = sum(
        path.stat().st_size for path in (tmp_path / "checkpoint-6").rglob("*.*") if path.name != "fsdp_safe.json"
    )
    assert size == on_disk
