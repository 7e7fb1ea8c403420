"""PEFT: checkpoints hold only what is trained, and resume exactly."""

import re

import peft
import pytest
import safetensors
import torch
from safetensors.torch import load_file
from transformers import set_seed

from tests.support import models
from tests.support.backends import shape_of
from tests.support.commands import cli
from tests.support.loops import Loop
from tests.support.ranks import failure, run
from tests.support.training import (
    At,
    assert_close,
    assert_same,
    catch_logs,
    check_exact_resume,
    make_trainer,
    reference,
    result_of,
    train,
    trained,
)
from trainer_fsdp_fix import FSDPSafeTrainer, load_state, save_state

pytestmark = pytest.mark.training


def base():
    set_seed(0)
    return models.llama()


def assert_adapter_loads(folder, logits):
    assert not list(folder.glob("model*.safetensors"))
    torch.testing.assert_close(models.logits_of(peft.PeftModel.from_pretrained(base(), folder)), logits)


@pytest.mark.parametrize("backend", ["fsdp2", "fsdp1", "fsdp1-flat", "ddp", "zero2", "zero3"])
@pytest.mark.slow_cases("fsdp1-flat", "zero2", "ddp")
def test_lora_with_modules_to_save(tmp_path, backend):
    whole = check_exact_resume(tmp_path, backend, model=lambda: models.lora(lora_dropout=0.2, modules_to_save=["norm"]))
    assert_adapter_loads(tmp_path / "whole/checkpoint-6", whole[0].logits)


@pytest.mark.core
def test_size_follows_the_trainable_part_and_moves_between_backends(tmp_path):
    whole = reference(tmp_path, "fsdp2", model=models.lora)
    trainable = sum(param.numel() for param in models.lora().parameters() if param.requires_grad)
    stored = [load_file(path) for path in (tmp_path / "checkpoint-3").rglob("*.safetensors")]
    assert sum(tensor.numel() for file in stored for tensor in file.values()) == 3 * trainable
    assert_adapter_loads(tmp_path / "checkpoint-6", whole[0].logits)
    assert_close(trained(tmp_path, "fsdp1", ranks=3, model=models.lora, resume=tmp_path / "checkpoint-3"), whole)


def test_several_adapters(tmp_path):
    def two_adapters():
        model = models.lora()
        model.add_adapter("second", models.lora_config(r=2, init_lora_weights=False))
        model.set_adapter("second")
        return model

    whole = check_exact_resume(tmp_path, "fsdp2", model=two_adapters)
    assert_adapter_loads(tmp_path / "whole/checkpoint-6/second", whole[0].logits)
    assert_adapter_loads(tmp_path / "whole/checkpoint-6", models.logits_of(base()))


def test_adapter_added_to_the_model_itself(tmp_path):
    def with_adapter():
        model = models.llama()
        model.add_adapter(models.lora_config())
        return model

    whole = check_exact_resume(tmp_path, "fsdp2", model=with_adapter)
    assert_adapter_loads(tmp_path / "whole/checkpoint-6", whole[0].logits)


@pytest.mark.parametrize("backend", ["single", "fsdp1"])
def test_prompt_tuning(tmp_path, backend):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    whole = check_exact_resume(tmp_path, backend, model=lambda: peft.get_peft_model(models.llama(), config))
    assert_adapter_loads(tmp_path / "whole/checkpoint-6", whole[0].logits)


def test_save_model_writes_the_adapter(tmp_path):
    def job():
        trainer = make_trainer(tmp_path, "fsdp1", model=models.lora, max_steps=2, save_strategy="no")
        trainer.train()
        trainer.save_model()
        return result_of(trainer, "fsdp1").logits

    logits = run(job)[0]
    assert_adapter_loads(tmp_path, logits)


def with_new_frozen_layer(seed):
    def build():
        model = base()
        torch.manual_seed(seed)  # As in a script that sets none before it builds the model.
        torch.nn.init.normal_(model.model.layers[1].mlp.up_proj.weight, std=0.02)
        return peft.get_peft_model(model, models.lora_config())

    return build


@pytest.mark.parametrize("backend", ["single", "fsdp1"])
def test_another_base_model_is_refused_by_name(tmp_path, backend):
    trained(tmp_path, "fsdp2", model=with_new_frozen_layer(1), stop=3)
    error = failure(lambda: train(tmp_path, backend, model=with_new_frozen_layer(2), resume=True), **shape_of(backend))
    assert error.startswith("CheckpointError")
    assert "this model has: base_model.model.model.layers.1.mlp.up_proj.weight. " in error


def test_the_same_base_in_bf16_is_accepted(tmp_path):
    whole = reference(tmp_path, "single", model=models.lora)
    resumed = trained(tmp_path, "zero3", model=models.lora, bf16=True, resume=tmp_path / "checkpoint-3")
    assert_close(resumed, whole, tolerance=0.02)


def with_projector():
    model = models.lora()
    model.base_model.model.model.layers[1].mlp.down_proj.requires_grad_(True)
    return model


class OwnSave(FSDPSafeTrainer):
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)


@pytest.mark.parametrize(("backend", "cls"), [("fsdp2", FSDPSafeTrainer), ("zero2", OwnSave)])
def test_what_is_trained_beside_the_adapter_gets_a_file(tmp_path, backend, cls):
    def job():
        warnings = catch_logs("WARNING")
        trainer = make_trainer(tmp_path, backend, model=with_projector, cls=cls)
        trainer.train()
        trainer.save_model(tmp_path / "final")
        return result_of(trainer, backend, warnings=warnings)

    results = run(job)
    (warning,) = (text for result in results for text in result.warnings if "beside the adapter" in text)
    assert "mlp.down_proj.weight" in warning
    cli("export", tmp_path / "checkpoint-6", tmp_path / "exported")
    for folder in (tmp_path / name for name in ("checkpoint-6", "final", "exported")):
        model = peft.PeftModel.from_pretrained(base(), folder)
        exec(
            re.search(r"call (model\..*False\))", warning)[1],
            {"model": model, "folder": folder, "safetensors": safetensors},
        )
        torch.testing.assert_close(models.logits_of(model), results[0].logits)
    resumed = trained(tmp_path / "new", backend, model=with_projector, cls=cls, resume=tmp_path / "checkpoint-3")
    assert_same(resumed, results, resumed_at=3)


@pytest.mark.parametrize("unmerges", [True, False])
def test_merging_the_adapter_in_mid_run(tmp_path, unmerges):
    def add_merge(trainer):
        def merge(_):
            trainer.model.merge_adapter()
            if unmerges:
                trainer.model.unmerge_adapter()

        trainer.add_callback(At(3, merge))

    options = {"model": lambda: models.lora().bfloat16()}
    trained(tmp_path, "single", stop=3, before=add_merge, **options)
    if not unmerges:
        error = failure(lambda: train(tmp_path, "single", resume=True, **options), 1)
        assert "q_proj.base_layer.weight" in error
        (tmp_path / "checkpoint-3" / re.search(r"delete (\S+) from", error)[1]).unlink()
        cli("verify", tmp_path / "checkpoint-3", "--accept-edits")
    assert trained(tmp_path, "single", resume=True, **options)[0].first_step == 3


def test_a_weight_that_is_frozen_in_mid_run_is_kept(tmp_path):
    def job(folder, model=with_projector, resume=None):
        trainer = make_trainer(folder, "single", model=model, safe={"allow_fresh_optimizer": True})
        projector = trainer.model.base_model.model.model.layers[1].mlp.down_proj
        trainer.add_callback(At(2, lambda _: projector.requires_grad_(False)))
        trainer.train(resume)
        trainer.save_model(folder / "final")
        return models.logits_of(trainer.model)

    first = run(lambda: job(tmp_path / "first"), 1)[0]
    second = run(lambda: job(tmp_path / "second", models.lora, str(tmp_path / "first/checkpoint-3")), 1)[0]
    for folder, logits in (("first/checkpoint-6", first), ("first/final", first), ("second/checkpoint-6", second)):
        model = peft.PeftModel.from_pretrained(base(), tmp_path / folder)
        model.load_state_dict(load_file(tmp_path / folder / "non_adapter_weights.safetensors"), strict=False)
        torch.testing.assert_close(models.logits_of(model), logits)


def merge_and_unmerge(model):
    model.merge_adapter()
    model.unmerge_adapter()


def test_a_trainer_that_has_merged_and_unmerged_can_resume_itself(tmp_path):
    def job():
        trainer = make_trainer(tmp_path, "single", model=lambda: models.lora().bfloat16())
        trainer.add_callback(At(4, lambda _: merge_and_unmerge(trainer.model)))
        trainer.train()
        return trainer.train(str(tmp_path / "checkpoint-3")).global_step

    assert run(job, 1) == [6]


def test_a_loop_may_merge_and_unmerge_before_its_first_save(tmp_path):
    def save():
        loop = Loop("single", [with_new_frozen_layer(1)])
        loop.parts[0][0].bfloat16()
        loop.epoch()
        merge_and_unmerge(loop.parts[0][0])
        save_state(loop.accelerator, tmp_path)

    def load(seed):
        warnings = catch_logs("WARNING")
        load_state(Loop("fsdp2", [with_new_frozen_layer(seed)]).accelerator, tmp_path)
        return warnings

    run(save, 1)
    assert any("close to those that the adapter was saved with" in text for text in run(lambda: load(1))[0])
    assert "this model has: base_model.model.model.layers.1.mlp.up_proj.weight. " in failure(lambda: load(2))
