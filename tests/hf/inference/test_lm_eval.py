"""The harness's `hf` model with an adapter, on shards and in one process."""

import peft
import pytest
import torch
from torch.distributed.tensor import DTensor
from transformers import set_seed

from tests.support import models
from tests.support.backends import live_backend
from tests.support.ranks import failure, rank, run
from trainer_fsdp_fix.hf.inference import lm_eval

pytestmark = pytest.mark.integration


def save(folder, config, **changes):
    set_seed(0)
    model = models.llama(max_position_embeddings=32, **changes)
    model.save_pretrained(folder / "base")
    models.tokenizer(eos_token="t1").save_pretrained(folder / "base")
    model.resize_token_embeddings(models.VOCABULARY)
    model = peft.get_peft_model(model, config)
    for param in model.parameters():
        if param.requires_grad:
            param.data.normal_(std=0.3)
    model.save_pretrained(folder / "adapter")


@pytest.fixture
def harness(tmp_path, monkeypatch):
    """Builds the harness's model, in a rank."""
    huggingface = pytest.importorskip("lm_eval.models.huggingface")
    monkeypatch.setenv("FSDP_SAFE", "1")

    def build(**options):
        lm_eval.shard_harness_if_asked()
        return huggingface.HFLM(str(tmp_path / "base"), device="cpu", **options)

    return build


def answers(model, count):
    from lm_eval.api.instance import Instance

    def requests(*arguments):
        return [Instance("", {}, (f"t{index + 2} t9 t4", *arguments), 0) for index in range(count)]

    scores = [score for score, _ in model.loglikelihood(requests(" t5 t6"))]
    return scores, model.generate_until(requests({"until": ["t7"], "max_gen_toks": 3}))


@pytest.mark.parametrize(
    ("config", "changes"),
    [
        (models.lora_config(), {}),
        (models.lora_config(use_dora=True, bias="all", modules_to_save=["up_proj"]), {"attention_bias": True}),
        (models.lora_config(target_modules=["embed_tokens", "q_proj"]), {"vocab_size": 40}),
    ],
    ids=["lora", "dora, biases and whole modules", "resized and tied embeddings"],
)
def test_an_adapter_scores_as_in_one_process(tmp_path, harness, config, changes):
    save(tmp_path, config, **changes)

    def sharded():
        model = harness(peft=str(tmp_path / "adapter"))
        assert live_backend(model.model) == "FSDP2"
        assert all(isinstance(param, DTensor) for param in model.model.parameters())
        return answers(model, 3 - rank())

    scores, texts = run(sharded)[0]
    alone, base = run(lambda: [answers(harness(peft=one), 3) for one in (str(tmp_path / "adapter"), None)], 1)[0]
    assert texts == alone[1]
    torch.testing.assert_close(scores, alone[0], atol=1e-5, rtol=0)
    assert scores != pytest.approx(base[0], abs=0.01)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (models.lora_config(init_lora_weights="pissa"), "loading it changes the base model's weights"),
        (peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"), "is a PROMPT_TUNING adapter"),
    ],
)
def test_an_adapter_that_needs_whole_weights_is_refused(tmp_path, harness, config, cause):
    save(tmp_path, config)
    error = failure(lambda: harness(peft=str(tmp_path / "adapter")))
    assert error.startswith("UnsupportedSetupError")
    assert cause in error


def test_an_option_that_would_be_ignored_is_refused(tmp_path, harness):
    save(tmp_path, models.lora_config())
    error = failure(lambda: harness(delta="weights"))
    assert error.startswith("UnsupportedSetupError: delta cannot be combined with --fsdp_safe")
