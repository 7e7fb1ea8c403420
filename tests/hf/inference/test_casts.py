"""`sharded_inference` in bf16, on models whose inputs and buffers are fp32. The live model is the judge."""

import pytest
import torch
import transformers
from accelerate import Accelerator
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from transformers import set_seed

from tests.support import models
from tests.support.backends import BACKENDS, accelerator_options, live_backend
from tests.support.device import DEVICE, allow_sharding, join_ranks
from tests.support.ranks import run
from tests.support.training import make_trainer
from trainer_fsdp_fix import FSDPSafeSeq2SeqTrainer, sharded_inference

pytestmark = pytest.mark.training

SIZES = {"vocab_size": models.VOCABULARY, "d_model": 12, "encoder_layers": 1, "decoder_layers": 1}
SIZES |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 7, "decoder_ffn_dim": 7}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1, "init_std": 0.5}
FEATURES = torch.randn(5, 8, 20, generator=torch.Generator().manual_seed(0))


def whisper():
    config = transformers.WhisperConfig(**SIZES, num_mel_bins=8, max_source_positions=10, begin_suppress_tokens=None)
    return transformers.WhisperForConditionalGeneration(config)


def speech_to_text():
    """Its positions are an fp32 buffer, which turns the hidden states back into fp32."""
    config = transformers.Speech2TextConfig(**SIZES, input_feat_per_channel=20, conv_channels=8)
    model = transformers.Speech2TextForConditionalGeneration(config)
    model._no_split_modules = ["Speech2TextEncoderLayer", "Speech2TextDecoderLayer"]
    return model


def clips():
    return [{"input_features": features, "labels": [3, 4, 5]} for features in FEATURES]


@pytest.mark.parametrize("backend", [pytest.param("fsdp2", marks=pytest.mark.core), "fsdp1", "zero3"])
def test_whisper_predicts_one_row_for_each_input(tmp_path, backend):
    def job():
        trainer = make_trainer(
            tmp_path,
            backend,
            model=whisper,
            data=clips,
            cls=FSDPSafeSeq2SeqTrainer,
            arguments_class=transformers.Seq2SeqTrainingArguments,
            predict_with_generate=True,
            generation_max_length=5,
            per_device_eval_batch_size=1,
            save_strategy="no",
            max_steps=1,
            bf16=True,
        )
        before = trainer.predict(clips()).predictions
        trainer.train()  # The warm-up's first step has a learning rate of zero.
        return before.tolist(), trainer.predict(clips()).predictions.tolist()

    set_seed(0)
    reference = whisper().eval().bfloat16()
    expected = [reference.generate(features[None].bfloat16(), max_length=5)[0].tolist() for features in FEATURES]
    assert len(set(map(tuple, expected))) > 1
    for before, after in run(job):
        assert [row[: len(tokens)] for row, tokens in zip(before, expected, strict=True)] == expected
        assert after == before


@pytest.mark.parametrize(
    ("build", "backend"), [(whisper, "zero3"), (speech_to_text, "fsdp2"), (speech_to_text, "fsdp1-flat")]
)
def test_the_model_the_copy_and_its_parts_take_fp32_inputs(build, backend):
    def job():
        allow_sharding()
        accelerator = Accelerator(mixed_precision="bf16", **accelerator_options(backend))
        set_seed(0)
        model = build()
        model = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))[0]
        assert live_backend(model) == BACKENDS[backend].live
        model.eval()
        features = FEATURES.to(DEVICE)
        inputs = {"input_features": features, "decoder_input_ids": models.PROBE[:1].expand(5, -1).to(DEVICE)}
        with sharded_inference(model) as unwrapped:
            logits = [one(**inputs).logits for one in (model, unwrapped)]
            encoded = unwrapped.get_encoder()(features)
            encoded.last_hidden_state = encoded.last_hidden_state.float()
            logits.append(unwrapped(encoder_outputs=encoded, decoder_input_ids=inputs["decoder_input_ids"]).logits)
            tokens = [one.generate(features, max_length=5).tolist() for one in (model, unwrapped)]
        assert len(tokens[0]) == len(FEATURES)
        assert tokens[0] == tokens[1]
        with torch.no_grad():  # ZeRO leaves the casting to its caller.
            expected = model(**inputs | {"input_features": features.bfloat16()}).logits
        torch.testing.assert_close(logits, [expected] * 3)

    run(job)


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.linear, self.norm = nn.Linear(7, 7), norm(7)

    def forward(self, hidden):
        return self.norm(self.linear(hidden))


class Regressor(nn.Module):
    """Takes its input in a dict, and adds an fp32 buffer to it."""

    def __init__(self, norm):
        super().__init__()
        self.blocks = nn.Sequential(Block(norm), Block(norm))
        self.gain = nn.Parameter(torch.rand(7))
        self.register_buffer("offset", torch.rand(7), persistent=False)

    def forward(self, batch):
        return self.blocks(batch["values"] + self.offset) * self.gain


def fsdp1_with_batch_norms():
    policy = MixedPrecision(torch.bfloat16, buffer_dtype=torch.bfloat16)
    options = {"auto_wrap_policy": ModuleWrapPolicy({Block}), "device_id": torch.device(DEVICE)}
    return FullyShardedDataParallel(Regressor(nn.BatchNorm1d), mixed_precision=policy, **options)


def fsdp2_with_a_policy_for_each_unit():
    model = Regressor(nn.LayerNorm)
    fully_shard(model.blocks[0], mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    fully_shard(model.blocks[1], mp_policy=MixedPrecisionPolicy(torch.float32, output_dtype=torch.bfloat16))
    return fully_shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, cast_forward_inputs=False))


@pytest.mark.parametrize(
    ("build", "live"), [(fsdp1_with_batch_norms, "FSDP1 FULL_SHARD"), (fsdp2_with_a_policy_for_each_unit, "FSDP2")]
)
def test_without_autocast_the_result_has_the_bits_of_the_live_model(build, live):
    def job():
        join_ranks()
        set_seed(0)
        model, batch = build().eval(), {"values": torch.randn(4, 7, device=DEVICE)}
        assert live_backend(model) == live
        with sharded_inference(model) as unwrapped:
            results = [model(batch), unwrapped(batch)]
        assert model.offset.dtype == batch["values"].dtype == torch.float32
        with torch.no_grad():
            torch.testing.assert_close(results, [model(batch)] * 2, rtol=0, atol=0)

    run(job)
