"""The state that TRL's trainers keep outside the model: rollouts, reference models that move, and averages."""

import logging

import datasets
import deepspeed
import pytest
import torch
import trl
from torch.distributed.fsdp import FSDPModule
from transformers import AutoModelForCausalLM, TrainerCallback, set_seed

from tests.support import models
from tests.support.backends import BACKENDS, arguments_for, live_backend, shape_of
from tests.support.ranks import run
from tests.support.training import assert_opens, catch_logs, names_in, trained
from trainer_fsdp_fix import FSDPSafeMixin
from trainer_fsdp_fix.hf.patches import trl_rollouts
from trainer_fsdp_fix.hf.patches.declaration import declared_in

pytestmark = pytest.mark.integration

TEXTS = [" ".join(f"t{token}" for token in row["input_ids"]) for row in models.rows(24)]
PAIRS = {"prompt": [text + " " for text in TEXTS], "chosen": TEXTS[1:] + TEXTS[:1], "rejected": TEXTS[::-1]}
ONLINE = {"num_generations": 2, "max_completion_length": 4}
SYNC = {"sync_ref_model": True, "ref_model_sync_steps": 2, "beta": 0.5}


def reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


class ReshardsReference(TrainerCallback):
    """TRL 1.21 leaves the root of an FSDP2 reference model gathered, and then fails to update it, also in stock."""

    def __init__(self, reference):
        self.reference = reference

    def on_optimizer_step(self, args, state, control, **kwargs):
        for module in self.reference.modules():
            if isinstance(module, FSDPModule):
                module.reshard()


def train(folder, recipe, backend, resume=None, *, stock=False, **settings):
    """Returns rank 0's logits and the package's warnings."""
    stock_class = getattr(trl, f"{recipe}Trainer")  # Imported before the ranks are forked.

    def job():
        warnings, tokenizer = catch_logs(logging.WARNING), models.tokenizer(eos_token="t1")
        defaults = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
        defaults |= {"max_steps": 5, "save_steps": 3, "learning_rate": 0.01, "per_device_train_batch_size": 2}
        args = getattr(trl, f"{recipe}Config")(str(folder / "out"), **defaults | arguments_for(backend) | settings)
        if BACKENDS[backend].stage:
            deepspeed.init_distributed("gloo")
        set_seed(0)
        given = {"train_dataset": datasets.Dataset.from_dict(PAIRS), "processing_class": tokenizer}
        if recipe != "DPO":
            given["reward_funcs"] = reward
        cls = stock_class if stock else type("Safe", (FSDPSafeMixin, stock_class), {})
        trainer = cls(AutoModelForCausalLM.from_pretrained(folder / "base"), args=args, **given)
        if recipe != "DPO":
            assert all(hasattr(trainer, one.name) for one in declared_in(trl_rollouts.__name__))
        if backend == "fsdp2":
            trainer.add_callback(ReshardsReference(trainer.ref_model))
        trainer.train(resume and str(folder / f"out/checkpoint-{resume}"))
        assert live_backend(trainer.model_wrapped) == BACKENDS[backend].live
        ours = [warning for warning in warnings if "rollout" in warning or "state" in warning]
        return models.logits_of(trainer.model_wrapped if BACKENDS[backend].version else trainer.model), ours

    if not (folder / "base").exists():
        set_seed(0)
        models.llama(initializer_range=0.3).save_pretrained(folder / "base")
    return run(job, **shape_of(backend))[0]


@pytest.mark.parametrize(
    ("recipe", "backend", "settings", "saved"),
    [
        ("GRPO", "fsdp2", {"num_iterations": 2, **ONLINE, **SYNC}, ["ref_model", "rollout"]),
        ("RLOO", "ddp", {"steps_per_generation": 4, "beta": 0.5, **ONLINE}, ["rollout"]),
        ("DPO", "zero3", SYNC, ["ref_model"]),
        ("DPO", "zero2", {"bf16": True, **SYNC}, ["ref_model"]),
        ("DPO", "fsdp1", SYNC, ["ref_model"]),
    ],
)
@pytest.mark.slow_cases("DPO-fsdp1-settings4-saved4")
def test_a_resume_is_exact(tmp_path, recipe, backend, settings, saved):
    whole, _ = train(tmp_path, recipe, backend, **settings)
    assert_opens(tmp_path / "out/checkpoint-5", whole, tolerance=0.1 if settings.get("bf16") else 1e-5)
    assert names_in(tmp_path / "out/checkpoint-3/registered") == [f"trl.{name}_state" for name in saved]
    resumed, warnings = train(tmp_path, recipe, backend, 3, **settings)
    assert torch.equal(resumed, whole)
    assert warnings == []


def test_grpo_resumes_exactly_in_a_later_epoch(tmp_path):
    settings = {"per_device_train_batch_size": 16, "max_steps": 6, "save_steps": 4, **ONLINE}
    whole, _ = train(tmp_path, "GRPO", "single", **settings)
    assert torch.equal(train(tmp_path, "GRPO", "single", 4, **settings)[0], whole)


def test_a_rollout_that_cannot_be_restored_gets_a_warning_only_in_its_middle(tmp_path):
    settings = {"num_iterations": 2, "save_steps": 1, "max_steps": 3, **ONLINE}
    train(tmp_path, "GRPO", "ddp", **settings)
    settings |= {"per_device_train_batch_size": 4, "save_strategy": "no"}
    assert train(tmp_path, "GRPO", "single", 2, **settings)[1] == []
    (warning,) = train(tmp_path, "GRPO", "single", 1, **settings)[1]
    assert "between two uses of a rollout" in warning


def test_stocks_checkpoint_gets_a_warning_for_each_part(tmp_path):
    settings = {"num_iterations": 2, "max_steps": 4, **ONLINE, **SYNC}
    train(tmp_path, "GRPO", "single", stock=True, **settings)
    model, rollout = train(tmp_path, "GRPO", "single", 3, **settings)[1]
    assert "has no state for: trl.ref_model. " in model
    assert "between two uses of a rollout" in rollout


def test_bema_ends_with_the_same_average_even_if_no_step_is_left(tmp_path):
    def average(resume):
        trained(tmp_path, "single", resume=resume, given={"callbacks": [trl.BEMACallback(update_freq=1)]})
        return models.logits_of(AutoModelForCausalLM.from_pretrained(tmp_path / "bema"))

    whole = average(None)
    for step in (3, 6):
        assert torch.equal(average(str(tmp_path / f"checkpoint-{step}")), whole)
