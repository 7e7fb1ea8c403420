"""Trainer's own features, and other kinds of model, still work."""

import os

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

from tests.support import models
from tests.support.backends import BACKENDS, live_backend
from tests.support.ranks import run
from tests.support.training import assert_same, catch_logs, make_trainer, names_in, result_of, trained

pytestmark = pytest.mark.training


def classifier():
    config = transformers.BertConfig(**models.SIZES | {"max_position_embeddings": 16})
    rows = [{"input_ids": row["input_ids"], "labels": row["labels"][0] % 2} for row in models.rows()]
    return transformers.BertForSequenceClassification(config), rows


def vision_model():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 6], depths=[1, 1], layer_type="basic")
    images = torch.randn(48, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    return transformers.ResNetForImageClassification(config), [
        {"pixel_values": x, "labels": int(x.sum() > 0)} for x in images
    ]


@pytest.mark.parametrize(("make", "backend"), [(classifier, "fsdp2"), (vision_model, "fsdp1"), (vision_model, "zero3")])
@pytest.mark.slow_cases("vision_model-zero3")
def test_classifiers_and_batch_norm(tmp_path, make, backend):
    def logits(model):
        batch = transformers.default_data_collator(make()[1][:2])
        return model.eval()(**batch).logits.detach()

    def job(resume):
        trainer = make_trainer(
            tmp_path,
            backend,
            model=lambda: make()[0],
            data=lambda: make()[1],
            fsdp_config={"auto_wrap_policy": "NO_WRAP"},
        )
        trainer.train(resume)
        assert live_backend(trainer.model_wrapped) == BACKENDS[backend].live
        return logits(trainer.model)

    whole = run(lambda: job(None))
    torch.testing.assert_close(logits(type(make()[0]).from_pretrained(tmp_path / "checkpoint-6")), whole[0])
    torch.testing.assert_close(run(lambda: job(tmp_path / "checkpoint-3")), whole, rtol=0, atol=0)


@pytest.mark.core
@pytest.mark.parametrize("backend", ["fsdp2", "fsdp1", "ddp"])
@pytest.mark.slow_cases("fsdp1", "ddp")
def test_train_twice_and_resume_in_the_same_trainer(tmp_path, backend):
    def job():
        trainer = make_trainer(tmp_path, backend)
        trainer.train()
        first = result_of(trainer, backend).logits
        trainer.train(tmp_path / "checkpoint-3")
        assert torch.equal(result_of(trainer, backend).logits, first)
        trainer.train()
        return first, result_of(trainer, backend).logits

    first, again = run(job)[0]
    assert not torch.equal(first, again)
    torch.testing.assert_close(models.logits_of(AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-6")), again)


@pytest.mark.parametrize("backend", ["single", "fsdp1", "fsdp2"])
def test_auto_find_batch_size(tmp_path, backend):
    def build():
        def run_out(_, __, inputs):
            if len(inputs["input_ids"]) > 5:
                raise RuntimeError("CUDA out of memory.")

        model = models.llama()
        model.register_forward_pre_hook(run_out, with_kwargs=True)
        return model

    options = {"model": build, "auto_find_batch_size": True, "data_seed": 1}
    whole = trained(tmp_path, backend, **options)
    resumed = trained(tmp_path, backend, resume=tmp_path / "checkpoint-3", **options)
    assert_same(resumed, whole, resumed_at=3)
    assert not [text for text in resumed[0].warnings if "global batch" in text]


@pytest.mark.parametrize(("level", "shown"), [("warning", True), ("error", False)])
def test_transformers_log_level_governs_ours(tmp_path, level, shown):
    def job():
        lines = catch_logs(0)
        make_trainer(tmp_path, "single", log_level=level, max_steps=1).train()
        return any(line.startswith("Saved ") for line in lines)

    assert run(job, 1) == [shown]


@pytest.mark.parametrize("spelling", ["~/a b/é/", "link", "./a b/é/../é"])
def test_paths_as_people_write_them(tmp_path, spelling):
    (tmp_path / "a b/é").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "a b/é")

    def job(resume):
        os.chdir(tmp_path)
        os.environ["HOME"] = str(tmp_path)
        trainer = make_trainer(spelling, "fsdp2", save_total_limit=2)
        trainer.train(resume)
        trainer.save_model(f"{spelling}/final/")
        return result_of(trainer, "fsdp2").logits

    assert torch.equal(run(lambda: job(None))[0], run(lambda: job(f"{spelling}/checkpoint-3/"))[0])
    assert names_in(tmp_path / "a b/é") == ["checkpoint-3", "checkpoint-6", "final"]
