"""Frozen weights are hashed during the next step only if nothing can change them meanwhile."""

import functools
import threading

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import TrainerCallback

from tests.support import models
from tests.support.ranks import run
from tests.support.training import At, assert_opens, make_trainer
from trainer_fsdp_fix.backends.dtensor import local
from trainer_fsdp_fix.checkpoint.save.host_buffer import HostBuffer
from trainer_fsdp_fix.checkpoint.save.snapshot import Snapshots
from trainer_fsdp_fix.checkpoint.state import model_weights

pytestmark = pytest.mark.training


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(model_weights, "MIN_FROZEN", 1)


def mostly_frozen():
    model = models.llama().requires_grad_(False)
    model.model.layers[1].mlp.requires_grad_(True)
    return model


def note_checks():
    """Returns a list that gets, for each check, whether it was late and whether it copied. Late ones are slow."""
    check, finish, checks, is_late = HostBuffer.fill_if_changed, Snapshots._run_late_part, [], threading.local()

    def late_part(snapshots):
        is_late.value = True
        finish(snapshots)
        is_late.value = False

    def noted(buffer, tensors):
        late = getattr(is_late, "value", False)
        threading.Event().wait(0.2 * late)
        check(buffer, tensors)
        checks.append((late, not buffer.times_unchanged))

    HostBuffer.fill_if_changed, Snapshots._run_late_part = noted, late_part
    return checks


@pytest.mark.gpu
@pytest.mark.parametrize("bf16", [False, True])
def test_they_are_checked_late_once_steady_and_copied_only_after_a_change(tmp_path, bf16):
    def job():
        checks, logits = note_checks(), {}

        class Edits(TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                if state.global_step == 4:
                    local(trainer.model.model.norm.weight).data[0] += 1
                logits[state.global_step] = models.logits_of(trainer.model)

        options = {"model": mostly_frozen, "save_steps": 1, "per_device_train_batch_size": 1, "max_steps": 5}
        trainer = make_trainer(tmp_path, "fsdp2", given={"callbacks": [Edits()]}, bf16=bf16, **options)
        trainer.train()
        return checks[1:], logits

    checks, logits = run(job)[0]
    assert checks == [(False, False), (False, False), (True, False), (True, True), (False, False)]
    for step in (3, 4, 5):
        assert_opens(tmp_path / f"checkpoint-{step}", logits[step], tolerance=0.03 if bf16 else 1e-5)


def in_a_callback(trainer, edit):
    trainer.add_callback(type("Edits", (TrainerCallback,), {"on_step_begin": lambda *_, **__: edit()})())


def in_a_wrapped_forward(trainer, edit):
    forward = trainer.model.forward
    trainer.model.forward = functools.wraps(forward)(lambda **inputs: edit() or forward(**inputs))


def in_train(trainer, edit):
    norm = trainer.model.model.norm
    norm.__class__ = type("Edits", (type(norm),), {"train": lambda *_: edit()})


def in_a_global_hook(trainer, edit):
    torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, _: edit() if module is trainer.model else None
    )


def by_max_norm(trainer, edit):
    trainer.add_callback(At(3, lambda _: setattr(trainer.model.model.embed_tokens, "max_norm", 1e-3)))


def rwkv():
    """It rescales weights for an evaluation, and back in its next forward pass."""
    shape = {"vocab_size": models.VOCABULARY, "hidden_size": 8, "num_hidden_layers": 3, "context_length": models.LENGTH}
    model = transformers.RwkvForCausalLM(transformers.RwkvConfig(**shape, rescale_every=1, use_cache=False))
    model.rwkv.requires_grad_(False)
    return model


@pytest.mark.parametrize("way", [in_a_callback, in_a_wrapped_forward, in_train, in_a_global_hook, by_max_norm, None])
def test_a_first_edit_that_comes_just_after_a_save_does_not_get_into_it(tmp_path, way):
    def job():
        checks, expected = note_checks(), {}

        def edit():
            if trainer.state.global_step == 3:
                trainer.model.model.norm.weight.data.add_(1)

        class Notes(TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                if state.global_step == 3:
                    expected.update({name: param.detach().clone() for name, param in trainer.model.named_parameters()})

            on_evaluate = on_step_end

        options = {"model": mostly_frozen} if way else {"model": rwkv, "eval_strategy": "steps", "eval_steps": 3}
        trainer = make_trainer(tmp_path, "single", save_steps=1, max_steps=4, given={"callbacks": [Notes()]}, **options)
        if way:
            way(trainer, edit)
        trainer.train()
        assert (False, True) in checks[3:]
        return expected

    (expected,), saved = run(job, 1), {}
    for file in (tmp_path / "checkpoint-3").glob("*.safetensors"):
        saved |= load_file(file)
    torch.testing.assert_close(saved, expected, rtol=0, atol=0)
