"""TRL's trainers and Optuna's search."""

import sys

import datasets
import deepspeed
import optuna
import pytest
import torch
import transformers
import trl
from transformers import AutoModelForCausalLM, set_seed

from tests.support import models
from tests.support.backends import BACKENDS, arguments_for, live_backend
from tests.support.faults import before_each_write
from tests.support.ranks import run
from tests.support.training import make_trainer, names_in
from trainer_fsdp_fix import FSDPSafeMixin, install

pytestmark = pytest.mark.integration

TEXTS = [" ".join(f"t{token}" for token in row["input_ids"]) for row in models.rows(24)]
RECIPES = {
    "SFT": {"text": TEXTS},
    "DPO": {"prompt": [text + " " for text in TEXTS], "chosen": TEXTS[1:] + TEXTS[:1], "rejected": TEXTS[::-1]},
}


@pytest.mark.parametrize(
    ("recipe", "lora", "by", "backend"),
    [
        ("SFT", False, "mixin", "fsdp2"),
        ("SFT", True, "flag", "fsdp2"),
        ("SFT", True, "mixin", "zero3"),
        ("DPO", False, "flag", "fsdp2"),
        ("DPO", True, "mixin", "fsdp2"),
        ("DPO", True, "flag", "fsdp1"),
    ],
)
@pytest.mark.slow_cases("SFT-False-mixin-fsdp2", "DPO-True-mixin-fsdp2", "DPO-False-flag-fsdp2")
def test_trl(tmp_path, recipe, lora, by, backend):
    models.llama().save_pretrained(tmp_path / "base")

    def job(resume):
        cls, tokenizer = getattr(trl, f"{recipe}Trainer"), models.tokenizer()
        tokenizer.eos_token = "t1"
        if by == "flag":
            sys.argv[1:] = ["--fsdp_safe"]
            install()
        else:
            cls = type("Safe", (FSDPSafeMixin, cls), {})
        settings = {
            "use_cpu": True,
            "bf16": False,
            "max_steps": 4,
            "save_steps": 2,
            "learning_rate": 0.01,
            "report_to": [],
        }
        settings |= {"per_device_train_batch_size": 2, "gradient_checkpointing": False, **arguments_for(backend)}
        args = getattr(trl, f"{recipe}Config")(str(tmp_path / "out"), **settings)
        if backend == "zero3":
            deepspeed.init_distributed("gloo")  # accelerate does this on GPUs only.
        set_seed(0)
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        data = datasets.Dataset.from_dict(RECIPES[recipe])
        trainer = cls(
            model,
            args=args,
            train_dataset=data,
            processing_class=tokenizer,
            peft_config=models.lora_config() if lora else None,
        )
        background_writes = []
        before_each_write(lambda: background_writes.append(trainer.state.global_step))
        trainer.train(resume)
        assert live_backend(trainer.model_wrapped) == BACKENDS[backend].live
        assert background_writes, "TRL's own _save_checkpoint made the saves block"
        return models.logits_of(trainer.model)

    whole = run(lambda: job(None))[0]
    assert "README.md" in names_in(tmp_path / "out")
    torch.testing.assert_close(
        models.logits_of(AutoModelForCausalLM.from_pretrained(tmp_path / "out/checkpoint-4")), whole
    )
    assert torch.equal(run(lambda: job(str(tmp_path / "out/checkpoint-2")))[0], whole)


@pytest.mark.parametrize("backend", ["single", "fsdp2"])
def test_model_init_and_hyperparameter_search(tmp_path, backend):
    def job():
        trainer = make_trainer(
            tmp_path,
            backend,
            model=lambda: None,
            given={"model_init": lambda: models.llama(), "callbacks": [Look()]},
            eval_strategy="steps",
            eval_steps=3,
            per_device_eval_batch_size=6,  # No rank repeats a row to fill its batch.
            save_total_limit=1,
        )
        best = trainer.hyperparameter_search(
            lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 1e-3, 1e-2)},
            n_trials=2,
            sampler=optuna.samplers.GridSampler({"learning_rate": [1e-3, 1e-2]}, seed=0),
            backend="optuna",
        )
        return best and (best.run_id, best.objective)

    seen = []

    class Look(transformers.TrainerCallback):
        def on_train_end(self, args, state, control, model, **kwargs):
            assert live_backend(model) == BACKENDS[backend].live
            seen.append(models.logits_of(model))

    best, logits = run(lambda: (job(), seen), 1 + (backend != "single"))[0]
    assert [names_in(tmp_path / name) for name in names_in(tmp_path)] == [["checkpoint-6"]] * 2
    for folder, expected in zip(sorted(tmp_path.glob("*/*")), logits, strict=True):
        torch.testing.assert_close(models.logits_of(AutoModelForCausalLM.from_pretrained(folder)), expected)
    held_out = transformers.default_data_collator(models.rows(12, seed=2))
    losses = [
        AutoModelForCausalLM.from_pretrained(folder)(**held_out).loss.item() for folder in sorted(tmp_path.glob("*/*"))
    ]
    assert abs(losses[0] - losses[1]) > 1e-3
    assert best == (str(losses.index(min(losses))), pytest.approx(min(losses), abs=1e-5))
