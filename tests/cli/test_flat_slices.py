"""A flat slice where a matrix belongs is told from a norm's vector by shapes, never by names."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from tests.support import models
from tests.support.commands import cli
from tests.support.ranks import failure, run
from trainer_fsdp_fix import load_pretrained


def bart():
    sizes = {"vocab_size": models.VOCABULARY, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
    return transformers.BartForConditionalGeneration(transformers.BartConfig(**sizes, max_position_embeddings=16))


def gpt2():
    config = transformers.GPT2Config(vocab_size=models.VOCABULARY, n_embd=12, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config)


def replace_tensor(folder, name, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {name: change(tensors[name]).clone()}, folder / "model.safetensors")


@pytest.mark.core
@pytest.mark.parametrize("has_config", [True, False])
def test_a_norm_that_is_named_like_an_embedding_is_healthy(tmp_path, has_config):
    (model := bart()).save_pretrained(tmp_path / "bart")
    model.config.save_pretrained(tmp_path / "base")
    if not has_config:
        (tmp_path / "bart/config.json").unlink()

    def job():
        load_pretrained(fresh := bart(), tmp_path / "bart")
        return models.logits_of(fresh)

    assert "weights only" in cli("inspect", tmp_path / "bart")
    assert "good" in cli("verify", tmp_path / "bart")
    cli("export", tmp_path / "bart", tmp_path / "out", "--base", tmp_path / "base")
    exported = models.logits_of(type(model).from_pretrained(tmp_path / "out"))
    torch.testing.assert_close([exported, *run(job, 1)], [models.logits_of(model)] * 2)


def test_so_is_one_in_a_plain_module(tmp_path):
    def build():
        return nn.ModuleDict({"embed_norm": nn.RMSNorm(7), "head": nn.LayerNorm(70), "out": nn.Linear(7, 3)})

    save_file(build().state_dict(), tmp_path / "model.safetensors")
    assert "good" in cli("verify", tmp_path)
    assert run(lambda: load_pretrained(build(), tmp_path), 1) == [([], [], [])]


@pytest.mark.parametrize(
    ("build", "name", "length", "has_config"),
    [
        pytest.param(gpt2, "transformer.h.0.attn.c_attn.weight", 12, True, marks=pytest.mark.core),
        (models.mixtral, "model.layers.0.block_sparse_moe.experts.1.w1.weight", 120, True),
        (gpt2, "transformer.wpe.weight", 5000, False),
        (gpt2, "transformer.h.0.attn.c_attn.weight", 0, False),
    ],
)
def test_a_slice_is_reported_whatever_its_name(tmp_path, build, name, length, has_config):
    build().save_pretrained(folder := tmp_path / "model")
    replace_tensor(folder, name, lambda tensor: tensor.flatten()[:length])
    if not has_config:
        (folder / "config.json").unlink()
    message = f"flat slice of one rank where whole weights belong: {name} has shape [{length}]"
    for words in (["inspect", folder], ["verify", folder], ["export", folder, tmp_path / "out"]):
        assert message in cli(*words, status=1)
    error = failure(lambda: load_pretrained(build(), folder, strict=False), 1)
    assert error.startswith("DamagedCheckpointError")
    assert message in error
