"""`save_on_error`: a step raises on one rank while the others wait for it in a collective of training."""

import functools
import os
import random
import signal
import time
import types

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import TrainerCallback

from tests.support import models
from tests.support.backends import shape_of
from tests.support.faults import before_each_write
from tests.support.ranks import launch, rank
from tests.support.training import (
    At,
    assert_close,
    assert_opens,
    assert_same,
    best_at,
    names_in,
    reference,
    train,
    trained,
)
from trainer_fsdp_fix import FSDPSafeTrainer
from trainer_fsdp_fix.hf.trainer.unattended import rescue

pytestmark = pytest.mark.training

SAVES_ON_ERROR = {"save_on_error": True}
# Five steps to an epoch, and a draw from the global generator in each batch and in each forward pass.
NOISY = {
    "model": functools.partial(models.llama, dropout=0.3),
    "given": {"data_collator": models.noisy_collator},
    "gradient_accumulation_steps": 2,
    "per_device_train_batch_size": 2,
    "data": functools.partial(models.rows, 40),
    "max_steps": 7,
    "save_steps": 2,
}


def out_of_memory(*_):
    raise torch.OutOfMemoryError("no room")


def ctrl_c(*_):
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(0.01)


def strike(where, action=out_of_memory, *, after=3, ranks=(1,)):
    """For `before`: call `action` on some ranks, in the step that follows step `after`."""

    def install(trainer):
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
        passes = []

        def act(*_, **__):
            if trainer.state.global_step == after and rank() in ranks:
                passes.append(where)
                # The first batch of the step has left its gradients, random draws and statistics behind.
                if where not in ("forward", "backward") or len(passes) == trainer.args.gradient_accumulation_steps:
                    action()

        def watch_gradient(module, inputs, output):
            if output.requires_grad:
                output.register_hook(act)

        layer = [module for module in trainer.model.modules() if type(module) is torch.nn.Linear][1]
        if where == "forward":
            layer.register_forward_pre_hook(act)
        elif where == "backward":
            layer.register_forward_hook(watch_gradient)
        elif where == "data":
            collate = trainer.data_collator
            trainer.data_collator = lambda rows: act() or collate(rows)
        elif where == "update":
            register_optimizer_step_post_hook(act)
        else:
            trainer.add_callback(type("Strikes", (TrainerCallback,), {where: act})())

    return install


def crashed(folder, backend, before, *, safe=(), **options):
    safe = SAVES_ON_ERROR | dict(safe)
    return launch(lambda: train(folder, backend, before=before, safe=safe, **options), **shape_of(backend))


def assert_all_blame(outcomes, cause="OutOfMemoryError: no room"):
    assert outcomes[-1].error == cause
    for other in outcomes[:-1]:
        assert "rank 1 on " in other.error
        assert other.error.endswith(f"raised {cause}"), other.log


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "where", "step"),
    [
        pytest.param("fsdp2", "forward", 3, marks=pytest.mark.core),
        ("fsdp2", "data", 5),  # The last of its epoch.
        ("fsdp2", "on_log", 3),
        ("fsdp1", "backward", 3),
        ("zero2", "forward", 3),
        ("zero3", "backward", 3),
    ],
)
@pytest.mark.slow_cases("zero2-forward-3", "fsdp2-on_log-3")
def test_the_last_finished_step_is_saved_and_resumes_exactly(tmp_path, backend, where, step):
    whole = reference(tmp_path / "whole", backend, **NOISY)
    out = tmp_path / "out"
    assert_all_blame(crashed(out, backend, strike(where, after=step), **NOISY))
    assert names_in(out)[-2:] == [f"checkpoint-{step - 1}", f"checkpoint-{step}"]
    if where == "on_log":
        for result in whole:
            del result.losses[step]
    assert_same(trained(out, backend, safe={"auto_resume": True, **SAVES_ON_ERROR}, **NOISY), whole, resumed_at=step)


def test_buffers_are_those_of_the_finished_step(tmp_path):
    options = {"model": models.Plain, "ddp_broadcast_buffers": False, "max_steps": 4}
    whole = trained(tmp_path / "whole", "ddp", **options)
    assert_all_blame(crashed(tmp_path / "out", "ddp", strike("backward"), save_strategy="no", **options))
    saved, expected = (load_file(tmp_path / name / "checkpoint-3/model.safetensors") for name in ("out", "whole"))
    torch.testing.assert_close(saved, expected, atol=0, rtol=0)
    assert_same(trained(tmp_path / "out", "ddp", resume=True, **options), whole, resumed_at=3)


def test_ctrl_c_lets_an_update_finish_and_plain_transformers_opens_the_result(tmp_path):
    whole = reference(tmp_path / "whole", "fsdp2", **NOISY)
    outcomes = crashed(tmp_path / "out", "fsdp2", strike("update", ctrl_c, after=2, ranks=(0, 1)), **NOISY)
    assert [outcome.error for outcome in outcomes] == ["KeyboardInterrupt: "] * 2
    assert_same(trained(tmp_path / "out", "fsdp2", resume=True, **NOISY), whole, resumed_at=3)
    assert_opens(tmp_path / "out/checkpoint-7", whole[0].logits)


def test_an_evaluation_that_failed_is_made_up_for(tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 3, "save_steps": 6, "load_best_model_at_end": True}
    options |= {"lr_scheduler_type": "reduce_lr_on_plateau", "warmup_steps": 0}
    options |= {"metric_for_best_model": "loss", "lr_scheduler_kwargs": {"patience": 0}}
    whole = trained(tmp_path / "whole", "fsdp2", **options)
    assert whole[0].best.endswith("checkpoint-3")
    assert_all_blame(crashed(tmp_path / "out", "fsdp2", strike("on_prediction_step"), **options))
    resumed = trained(tmp_path / "out", "fsdp2", resume=True, **options)
    assert_same(resumed, whole, resumed_at=3)
    assert resumed[0].best == str(tmp_path / "out/checkpoint-3")


def change_a_weight(trainer):
    trainer.model.lm_head.weight.data[5, 5] += 1e-6


def change_then_fail(change):
    def install(trainer):
        strike("on_step_begin", lambda: change(trainer), ranks=(0, 1))(trainer)
        strike("forward")(trainer)

    return install


def reset_a_moment(trainer):
    next(iter(trainer.optimizer.state.values()))["exp_avg"].zero_()


@pytest.mark.parametrize(
    ("backend", "before", "reason"),
    [
        ("zero2", strike("update"), "Nothing more is saved"),
        ("fsdp2", strike("on_step_end"), "Nothing more is saved"),
        ("ddp", change_then_fail(change_a_weight), "embed_tokens.weight has been changed since the end of step 3"),
        ("fsdp2", change_then_fail(reset_a_moment), "the optimizer's state has been changed"),
        ("ddp", change_then_fail(lambda trainer: trainer.lr_scheduler.step()), "the scheduler has been changed"),
    ],
    ids=["in the optimizer", "before all callbacks have seen the step", "weights", "moments", "scheduler"],
)
def test_a_torn_step_is_never_written(tmp_path, backend, before, reason):
    outcomes = crashed(tmp_path, backend, before, save_total_limit=1, **NOISY)
    assert_all_blame(outcomes)
    assert reason in outcomes[0].log
    assert [name for name in names_in(tmp_path) if "claim" not in name] == ["checkpoint-2"]


class HangsInItsSave(FSDPSafeTrainer):
    def _save_checkpoint(self, model, trial):
        if self.state.global_step == 3:
            time.sleep(1000)
        super()._save_checkpoint(model, trial)


def test_it_gives_up_and_a_stuck_rank_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(rescue, "_GRACE_SECONDS", 0.5)

    def before(trainer):
        strike("on_step_begin")(trainer)
        strike("on_step_begin", lambda: time.sleep(1000), ranks=(0,))(trainer)

    stuck, failed = crashed(tmp_path, "fsdp2", before, cls=HangsInItsSave, safe={"timeout": 5}, **NOISY)
    assert (stuck.error, failed.error) == ("died", "OutOfMemoryError: no room")
    assert "Gave up saving after 5 s" in stuck.log
    assert stuck.log.strip().endswith("raised OutOfMemoryError: no room")
    assert [name for name in names_in(tmp_path) if not name.startswith(".")] == ["checkpoint-2"]


def test_a_killed_rank_costs_no_wait(tmp_path):
    kill = strike("forward", lambda: os.kill(os.getpid(), signal.SIGKILL))
    survivor, _ = crashed(tmp_path, "fsdp2", kill, safe={"async_save": False}, **NOISY)
    assert survivor.error.startswith("RuntimeError")
    assert "The save after the error has failed" in survivor.log
    assert names_in(tmp_path) == ["checkpoint-2"]


def test_a_stuck_rank_finishes_its_background_save_before_it_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(rescue, "_GRACE_SECONDS", 0.1)

    def before(trainer):
        before_each_write(lambda: time.sleep(0.7))
        strike("on_step_end")(trainer)

    stuck, _ = crashed(tmp_path, "fsdp2", before, safe={"async_save": True}, **NOISY)
    assert "Nothing more is saved" in stuck.log
    assert (tmp_path / "checkpoint-2/fsdp_safe.json").exists()


@pytest.mark.parametrize("backend", ["fsdp1", "fsdp1-flat"])
def test_a_save_from_inside_a_gathered_unit_moves_to_another_backend(tmp_path, backend):
    whole = reference(tmp_path / "whole", backend)
    assert_all_blame(crashed(tmp_path / "out", backend, strike("forward", after=4)))
    assert_close(trained(tmp_path / "out", "zero3", resume=True), whole, resumed_at=4)


class Counts(FSDPSafeTrainer):
    """Its loss depends on registered state that each forward pass changes, and on a second model."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.passes, self.noise, self.teacher = torch.zeros(()), random.Random(rank()), models.llama()
        fully_shard(self.teacher.requires_grad_(False).eval())
        counter = types.SimpleNamespace(
            state_dict=lambda: [self.passes], load_state_dict=lambda s: self.passes.copy_(*s)
        )
        for name, state in {"passes": counter, "noise": self.noise, "teacher": self.teacher}.items():
            self.register_state(name, state)

    def compute_loss(self, model, inputs, **kwargs):
        scale = self.passes.add_(1).item() + self.noise.random() + self.teacher(**inputs).loss.item()
        return scale * super().compute_loss(model, inputs, **kwargs)


def test_registered_state_is_that_of_the_finished_step(tmp_path):
    whole = trained(tmp_path / "whole", "fsdp2", cls=Counts, **NOISY)
    assert_all_blame(crashed(tmp_path / "out", "fsdp2", strike("forward"), cls=Counts, **NOISY))
    assert_same(trained(tmp_path / "out", "fsdp2", cls=Counts, resume=True, **NOISY), whole, resumed_at=3)


def test_an_error_during_a_stop_keeps_the_evaluation_owed(tmp_path):
    def options(*callbacks):
        best = best_at(2)
        best["given"]["callbacks"] += callbacks
        return best | {"safe": {"unattended": True}}

    stop = At(2, lambda _: (tmp_path / "stop-now").touch())
    assert_all_blame(crashed(tmp_path, "single", strike("on_log", after=2, ranks=(0,)), **options(stop)))
    assert trained(tmp_path, "single", **options())[0].best == str(tmp_path / "checkpoint-2")


def test_ctrl_c_in_the_last_step_lets_its_save_happen(tmp_path):
    [outcome] = crashed(tmp_path, "single", strike("update", ctrl_c, ranks=(0,)), max_steps=4, save_steps=4)
    assert outcome.error == "KeyboardInterrupt: "
    assert names_in(tmp_path) == ["checkpoint-4"]


def test_an_unattended_run_comes_back_on_fewer_ranks(tmp_path):
    whole = reference(tmp_path / "whole", "fsdp2")
    options = {"safe": {"unattended": True}, "per_device_train_batch_size": 6}
    assert_all_blame(crashed(tmp_path / "out", "fsdp2", strike("backward", after=2), **options))
    (outcome,) = launch(lambda: train(tmp_path / "out", "single", **options), 1)
    assert "gradient_accumulation_steps is 2 instead of 1, to keep the global batch of 12." in outcome.log
    assert_close([outcome.value], whole, resumed_at=2)
