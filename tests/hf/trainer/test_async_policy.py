"""Choosing between saves that block and saves in the background."""

import os

import pytest
from transformers import TrainerCallback

from tests.support.faults import assert_all_whole
from tests.support.ranks import run
from tests.support.training import catch_logs, make_trainer
from trainer_fsdp_fix import FSDPSafeTrainer
from trainer_fsdp_fix.hf.trainer import async_policy

pytestmark = pytest.mark.training


class Reads(TrainerCallback):
    def on_save(self, args, state, control, **kwargs):
        assert os.path.exists(f"{args.output_dir}/checkpoint-{state.global_step}/fsdp_safe.json")


class Overrides(FSDPSafeTrainer):
    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)


@pytest.mark.parametrize(
    ("options", "share", "line"),
    [
        ({}, 0.5, "Saves go on in the background."),
        ({}, 1e-9, "Saves block, because snapshots would take"),
        ({"given": {"callbacks": [Reads()]}, "safe": {"async_save": True}}, 0.5, "Saves block, because Reads.on_save"),
        ({"cls": Overrides}, 0.5, "Saves block, because the script's _save_checkpoint"),
        ({"cls": Overrides, "safe": {"async_save": True}}, 1e-9, "Saves go on in the background."),
    ],
)
def test_the_choice_is_logged_once(tmp_path, monkeypatch, options, share, line):
    monkeypatch.setattr(async_policy, "_MEMORY_SHARE", share)

    def job():
        lines = catch_logs("INFO")
        make_trainer(tmp_path, "single", **options).train()
        return lines

    lines = run(job, 1)[0]
    choices = [text[text.index("Saves ") :] for text in lines if "Saves " in text]
    assert choices[-1].startswith(line)
    assert len(choices) == 1 + ("snapshots" in line)  # Memory is measured at the first save.
    assert sum("training waited" in text for text in lines) == 2 * ("background" in line)
    assert_all_whole(tmp_path)


def test_the_snapshots_size_counts_state_that_is_not_elementwise(tmp_path):
    def job():
        trainer = make_trainer(tmp_path, "single", optim="adafactor", max_steps=1, save_strategy="no")
        trainer.train()
        slots = [value for state in trainer.optimizer.state.values() for value in state.values()]
        tensors = [*trainer.model.parameters(), *(one for one in slots if getattr(one, "ndim", 0))]
        assert async_policy._snapshot_size(trainer._fsdp_safe.context) == sum(tensor.nbytes for tensor in tensors)

    run(job, 1)
