"""A captured save makes one exchange, and gives way to the other kind whenever it might leave something out."""

import functools
import types
from pathlib import Path

import pytest
import torch
from transformers import PreTrainedModel, Trainer

from tests.support import models
from tests.support.ranks import rank, run
from tests.support.training import At, assert_opens, assert_same, make_trainer, reference, train, trained

pytestmark = pytest.mark.training


def count_exchanges(trainer):
    """Returns a list that gets the number of collectives of each captured save, and false for any other save."""
    ranks, save = trainer._fsdp_safe.context.ranks, trainer._fsdp_safe.checkpointer.save_if_captured
    counts = []

    def counted():
        first = ranks._collectives
        is_captured = save()
        counts.append(is_captured and ranks._collectives - first)
        return is_captured

    trainer._fsdp_safe.checkpointer.save_if_captured = counted
    return counts


@pytest.mark.core
def test_a_save_makes_one_exchange_and_renders_the_config_only_after_a_change(tmp_path):
    def job():
        trainer = make_trainer(tmp_path, "fsdp2", save_steps=1, given={"processing_class": models.tokenizer()})
        counts, renderings, rendered = count_exchanges(trainer), [], trainer._fsdp_safe.context.rendered
        keep, tokenizer = rendered.keep, trainer.processing_class
        rendered.keep = lambda *arguments: renderings.append(trainer.state.global_step) or keep(*arguments)
        trainer.add_callback(At(3, lambda _: setattr(trainer.model.config, "note", "changed")))
        trainer.add_callback(At(4, lambda _: setattr(tokenizer.backend_tokenizer.model, "unk_token", "other")))
        trainer.add_callback(At(5, lambda _: tokenizer.add_tokens(["new"])))
        trainer.train()
        return counts, renderings

    counts, renderings = run(job)[0]
    assert counts == [1, 1, False, False, False, 1]
    assert [step for step in renderings if step > 1] == [3, 4, 5]
    for step in range(1, 7):
        assert ("changed" in (tmp_path / f"checkpoint-{step}/config.json").read_text()) is (step >= 3)
        text = (tmp_path / f"checkpoint-{step}/tokenizer.json").read_text()
        assert ('"other"' in text, '"new"' in text) == (step >= 4, step >= 5)


@pytest.mark.parametrize(
    ("backend", "model"),
    [
        ("fsdp1-flat", models.llama),
        ("zero3", models.llama),
        pytest.param("fsdp2", lambda: models.add_lora(models.llama()), marks=pytest.mark.core, id="LoRA"),
    ],
)
def test_the_first_save_is_captured(tmp_path, backend, model):
    def job():
        trainer = make_trainer(tmp_path, backend, model=model, max_steps=2, bf16=True)
        counts = count_exchanges(trainer)
        trainer.train()
        return counts

    assert run(job) == [[1], [1]]


def test_it_is_prepared_after_the_first_step_that_has_not_overflowed(tmp_path):
    def job():
        trainer = make_trainer(tmp_path, "single", max_steps=3)
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
        trainer.model.lm_head.weight.register_hook(lambda grad: grad / min(1, trainer.state.global_step))
        counts = count_exchanges(trainer)
        trainer.train()
        return [count is not False for count in counts], trainer.accelerator.scaler.get_scale()

    assert run(job, 1) == [([True], 2**15)]


def test_a_run_that_saves_only_after_an_error_allocates_no_snapshot(tmp_path):
    def job():
        trainer = make_trainer(tmp_path, "single", max_steps=2, save_strategy="no", safe={"save_on_error": True})
        trainer.train()
        return list(trainer._fsdp_safe.context.manager.snapshots._buffers)

    assert run(job, 1) == [[]]


def test_if_one_rank_cannot_capture_all_save_step_by_step(tmp_path):
    def job():
        counts = []

        def before(trainer):
            counts.append(count_exchanges(trainer))
            if rank() == 1:
                trainer._fsdp_safe.checkpointer.captured.capturer.capture = lambda _: 1 / 0

        train(tmp_path / "out", "fsdp2", before=before, stop=3)
        return counts[0]

    assert run(job) == [[False], [False]]
    resumed = trained(tmp_path / "out", "fsdp2", resume=True)
    assert_same(resumed, reference(tmp_path / "whole", "fsdp2"), resumed_at=3)


def test_extra_state_that_cannot_be_deep_copied_is_saved(tmp_path):
    def build():
        model = models.llama()

        class Norm(type(model.model.norm)):
            def get_extra_state(self):
                return {"mean": self.weight.mean()}

            def set_extra_state(self, state):
                pass

        model.model.norm.__class__ = Norm
        return model

    whole = trained(tmp_path, "single", model=build, max_steps=3)
    assert_opens(tmp_path / "checkpoint-3", whole[0].logits)


@pytest.mark.parametrize("patched", ["Trainer._save", "the model's class", "the model", "the trainer's class"])
def test_a_file_that_patched_code_writes_is_of_each_step(tmp_path, patched):
    def job():
        trainer = make_trainer(tmp_path, "single", save_steps=1, max_steps=2)

        def noting(save):
            @functools.wraps(save)
            def with_a_note(self, output_dir, *arguments, **options):
                save(self, output_dir, *arguments, **options)
                Path(output_dir, "step.txt").write_text(str(trainer.state.global_step))

            return with_a_note

        if patched == "Trainer._save":
            Trainer._save = noting(Trainer._save)
        elif patched == "the model's class":
            PreTrainedModel.save_pretrained = noting(PreTrainedModel.save_pretrained)
        elif patched == "the model":
            trainer.model.save_pretrained = types.MethodType(noting(PreTrainedModel.save_pretrained), trainer.model)
        else:
            trainer.__class__ = type("Mine", (type(trainer),), {"_save_scaler": noting(type(trainer)._save_scaler)})
        trainer.train()

    run(job, 1)
    assert [(tmp_path / f"checkpoint-{step}/step.txt").read_text() for step in (1, 2)] == ["1", "2"]
