"""Models whose frozen weights bitsandbytes has quantised."""

import functools

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.support import low_bit, models
from tests.support.backends import shape_of
from tests.support.commands import cli
from tests.support.ranks import failure, run
from tests.support.training import check_exact_resume, make_trainer, result_of, train, trained
from trainer_fsdp_fix import FSDPSafeTrainer, load_pretrained, sharded_inference
from trainer_fsdp_fix.formats import manifest
from trainer_fsdp_fix.sharding.tensors import as_bytes

pytestmark = low_bit.MARKS


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return low_bit.save_base(tmp_path_factory.mktemp("base"))


class Scorer(nn.Module):
    """A trained head on a quantised model. It is no PEFT model, so the packed weights are saved too."""

    _no_split_modules = ("LlamaDecoderLayer",)

    def __init__(self, base, storage):
        super().__init__()
        self.body = low_bit.quantized(base, storage).model.requires_grad_(False)
        self.head = nn.Linear(64, models.VOCABULARY)

    def forward(self, input_ids, labels=None):
        logits = self.head(self.body(input_ids).last_hidden_state)
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), input_ids.flatten()), "logits": logits}


def assert_cast_except_packed(stored, state_dict, dtype):
    """`stored` has all of `state_dict`: quantised layers bit for bit, and the rest in `dtype`."""
    assert stored.keys() == state_dict.keys()
    layers = tuple(key.partition("weight.absmax")[0] for key in stored if key.endswith("weight.absmax"))
    assert layers
    for key, tensor in stored.items():
        if key.startswith(layers):
            assert tensor.dtype == state_dict[key].dtype, key
            assert torch.equal(as_bytes(tensor), as_bytes(state_dict[key])), key
        else:
            assert tensor.dtype == dtype, key


def state_dict_of(build):
    return run(lambda: {name: value.cpu() for name, value in build().state_dict().items()}, 1)[0]


@pytest.mark.parametrize(
    ("backend", "storage", "dtype", "optim"),
    [
        ("ddp", torch.uint8, torch.float32, "paged_adamw_8bit"),
        ("fsdp1", torch.float32, torch.float32, "paged_adamw_32bit"),
        ("fsdp2", torch.bfloat16, torch.bfloat16, "adamw_torch"),
        ("zero2", torch.uint8, torch.float32, "adamw_torch"),
    ],
)
def test_qlora_resumes_exactly_and_opens_with_peft(tmp_path, base, backend, storage, dtype, optim):
    model = functools.partial(low_bit.qlora, base, storage, dtype)
    whole = check_exact_resume(tmp_path, backend, model=model, optim=optim)

    def opened():
        plain = low_bit.quantized(base, storage, dtype)
        before = models.logits_of(plain)
        adapted = peft.PeftModel.from_pretrained(plain, tmp_path / "whole/checkpoint-6", autocast_adapter_dtype=False)
        return before, models.logits_of(adapted)

    before, after = run(opened, 1)[0]
    torch.testing.assert_close(after, whole[0].logits, atol=1e-5 if dtype == torch.float32 else 0.02, rtol=0)
    assert (after - before).abs().max() > 0.1


def test_qlora_moves_to_other_ranks_and_notices_another_base(tmp_path, base):
    model = functools.partial(low_bit.qlora, base, torch.float32)
    whole = trained(tmp_path, "fsdp2", model=model)
    (moved,) = trained(tmp_path / "moved", "single", model=model, resume=tmp_path / "checkpoint-3")
    torch.testing.assert_close(moved.logits, whole[0].logits, atol=1e-4, rtol=0)

    def edited():
        other = model()
        layer = other.get_submodule("base_model.model.model.layers.0.mlp.up_proj.base_layer")
        as_bytes(layer.weight.data)[::4] ^= 1  # These codes lie in the bits that rounding to bf16 would drop.
        return other

    error = failure(lambda: train(tmp_path, "single", model=edited, resume=True), 1)
    assert "other frozen weights than this model has: base_model.model.model.layers.0.mlp.up_proj.base_layer" in error


@pytest.mark.parametrize("backend", ["fsdp1", "fsdp2"])
def test_sharded_inference_dequantises(tmp_path, base, backend):
    def job():
        trainer = make_trainer(tmp_path, backend, model=lambda: low_bit.qlora(base, torch.float32), max_steps=1)
        trainer.train()
        expected = result_of(trainer, backend).logits
        with sharded_inference(trainer.model_wrapped):
            for _ in range(2):
                torch.testing.assert_close(models.logits_of(trainer.model_wrapped), expected)

    run(job, **shape_of(backend))


@pytest.mark.parametrize("backend", ["single", "fsdp2"])
def test_a_saved_model_keeps_its_packed_weights_and_their_scales(tmp_path, base, backend):
    model = functools.partial(Scorer, base, torch.float32)

    def job():
        trainer = make_trainer(tmp_path, backend, model=model, max_steps=3, safe={"export_dtype": "fp16"})
        trainer.train()
        trainer.save_model(tmp_path / "saved")

    run(job, **shape_of(backend))
    expected = state_dict_of(model)
    assert expected["body.layers.0.mlp.up_proj.weight"].isnan().any(), "some codes are the bits of a NaN"
    assert manifest.read(tmp_path / "checkpoint-3").finite
    assert_cast_except_packed(load_file(tmp_path / "saved/model.safetensors"), expected, torch.float16)
    cli("export", tmp_path / "checkpoint-3", tmp_path / "exported", "--dtype", "bf16")
    assert_cast_except_packed(load_file(tmp_path / "exported/model.safetensors"), expected, torch.bfloat16)


def test_a_resume_does_not_cast_packed_weights(tmp_path, base):
    trained(tmp_path, "single", model=functools.partial(Scorer, base, torch.bfloat16), stop=3)
    error = failure(lambda: train(tmp_path, "single", model=lambda: Scorer(base, torch.float16), resume=True), 1)
    assert "is bfloat16[1024, 1] in the checkpoint, and quantised as float16[1024, 1] in the model" in error


def test_a_scripts_own_save_is_given_packed_weights_as_they_are(tmp_path, base):
    class SavesAll(FSDPSafeTrainer):
        def _save(self, output_dir=None, state_dict=None):
            torch.save(state_dict, f"{output_dir}/all.pt")

    model = functools.partial(low_bit.qlora, base, torch.float32)

    def job():
        options = {"max_steps": 1, "save_strategy": "no", "safe": {"export_dtype": "bf16"}}
        trainer = make_trainer(tmp_path, "fsdp1", cls=SavesAll, model=model, **options)
        trainer.train()
        trainer.save_model(tmp_path / "saved")

    run(job, **shape_of("fsdp1"))
    assert_cast_except_packed(torch.load(tmp_path / "saved/all.pt"), state_dict_of(model), torch.bfloat16)


def test_an_adapter_that_holds_a_quantised_layer_keeps_it_packed(tmp_path, base):
    def model():
        plain = low_bit.quantized(base, torch.float32, llm_int8_skip_modules=["q_proj"])
        return peft.get_peft_model(plain, models.lora_config(target_modules=["lm_head"]))

    def job():
        trainer = make_trainer(tmp_path, "single", model=model, max_steps=3, safe={"export_dtype": "bf16"})
        trainer.train()
        trainer.save_model(tmp_path / "saved")
        return {name: value.cpu() for name, value in peft.get_peft_model_state_dict(trainer.model).items()}

    (expected,) = run(job, 1)
    cli("export", tmp_path / "checkpoint-3", tmp_path / "exported", "--dtype", "bf16")
    for folder in ("saved", "exported"):
        assert_cast_except_packed(load_file(tmp_path / folder / "adapter_model.safetensors"), expected, torch.bfloat16)


def test_export_of_a_quantised_model_opens_with_transformers(tmp_path, base):
    def save():
        model = low_bit.quantized(base, torch.float32, bnb_4bit_use_double_quant=False)
        model.save_pretrained(tmp_path / "quantized")
        return models.logits_of(model)

    def opened():
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "exported", dtype=torch.float32)
        return models.logits_of(low_bit.without_repacking(model))

    (logits,) = run(save, 1)
    cli("export", tmp_path / "quantized", tmp_path / "exported", "--dtype", "fp16")
    stored, exported = (load_file(tmp_path / name / "model.safetensors") for name in ("quantized", "exported"))
    assert_cast_except_packed(exported, stored, torch.float16)
    torch.testing.assert_close(run(opened, 1)[0], logits, atol=2e-3, rtol=0)


def test_load_pretrained_does_not_cast_floats_into_an_8_bit_layer(base):
    def job():
        config = BitsAndBytesConfig(load_in_8bit=True)
        load_pretrained(AutoModelForCausalLM.from_pretrained(base, quantization_config=config), base)

    assert "the model has quantised model.layers.0." in failure(job, 1)
