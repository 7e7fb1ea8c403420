"""Settings as people write them."""

import base64
import json
import os

import pytest
import torch

from tests.support import models
from tests.support.backends import zero_config
from tests.support.ranks import failure, run
from tests.support.training import assert_close, names_in, train, trained
from trainer_fsdp_fix import FSDPSafeConfig, UnsupportedSetupError, bundled_config, flags
from trainer_fsdp_fix.config import parse_dtype
from trainer_fsdp_fix.hf.patches import version_check


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"fsdp_safe_async_save": "False", "fsdp-safe-copies": " 3"}, {"async_save": False, "copies": 3}),
        ({"fsdp_safe_async_save": "AUTO", "fsdp_safe_timeout": "1e3"}, {"timeout": 1000}),
        ({"fsdp_safe_fallback": False, "fsdp_safe_export_dtype": "none"}, {"fallback": "never"}),
        (
            {"fsdp_safe_fallback": "ZeRO3", "fsdp_safe_allow_fresh_optimizer": "yes"},
            {"fallback": "zero3", "allow_fresh_optimizer": True},
        ),
        ({"fsdp_safe_fallback_gpus": ["L40S"], "fsdp_safe_timeout": None}, {"fallback_gpus": "L40S"}),
    ],
)
def test_our_options(given, expected):
    assert flags.apply(flags.read(given), FSDPSafeConfig()) == FSDPSafeConfig(**expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: FSDPSafeConfig(export_type="bf16"), "Did you mean export_dtype?"),
        (lambda: FSDPSafeConfig(fallback="zero_2"), "Did you mean zero2?"),
        (lambda: FSDPSafeConfig(copies=0), "from 1 up"),
        (lambda: FSDPSafeConfig(timeout="soon"), "positive number"),
        (lambda: flags.from_environment({"FSDP_SAFE_COPYS": "2"}), "Did you mean fsdp_safe_copies?"),
        (lambda: flags.take_from(["--fsdp_safe_timeout", "--other"]), "needs a value"),
        (lambda: flags.read({"fsdp_safe": "maybe"}), "true or false"),
        (lambda: bundled_config("zero2-offload"), "Did you mean zero2_offload?"),
    ],
)
def test_mistakes_are_explained(make, message):
    with pytest.raises((TypeError, ValueError)) as caught:
        make()
    assert message in str(caught.value)


def test_dtypes():
    assert {parse_dtype(name) for name in ("BF16", "torch.bfloat16", torch.bfloat16)} == {torch.bfloat16}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("clean"), "single", max_steps=2, warmup_steps=0)


LEGACY = {"fsdp_transformer_layer_cls_to_wrap": "LlamaDecoderLayer", "fsdp_backward_prefetch_policy": "BACKWARD_PRE"}
ENCODED = base64.urlsafe_b64encode(json.dumps(zero_config("zero2", reduce_bucket_size=1e4)).encode()).decode()


@pytest.mark.parametrize(
    ("backend", "settings", "strategy"),
    [
        ("fsdp1", {"fsdp": "full_shard auto_wrap", "fsdp_config": LEGACY | {"sync_module_states": "false"}}, "1"),
        ("grad-op", {"fsdp": ["shard_grad_op"], "fsdp_config": {"fsdp_use_orig_params": "True"}}, "shard_grad_op"),
        ("zero2", {"deepspeed": ENCODED}, "1"),
    ],
)
def test_spellings_of_fsdp_and_deepspeed_settings(tmp_path, clean, backend, settings, strategy):
    def build():
        os.environ["FSDP_SHARDING_STRATEGY"] = strategy
        return models.llama()

    assert_close(
        trained(tmp_path, backend, model=build, safe={"fallback": "auto"}, max_steps=2, warmup_steps=0, **settings),
        clean,
        resumed_at=0,
    )
    assert "fsdp_safe.json" in names_in(tmp_path / "checkpoint-2")


def test_a_strategy_that_accelerate_ignores_is_reported(tmp_path):
    results = trained(tmp_path, "fsdp1", fsdp_config={"reshard_after_forward": "hybrid_shard"}, max_steps=1)
    assert any("FSDP_SHARDING_STRATEGY: set it to HYBRID_SHARD" in text for text in results[0].warnings)


@pytest.mark.parametrize(("text", "message"), [("{,}", "is not JSON"), ("{}", "no zero_optimization section")])
def test_a_fallback_file_that_is_no_config(tmp_path, text, message):
    (tmp_path / "own.json").write_text(text, encoding="utf-8-sig")
    assert message in failure(lambda: train(tmp_path, "fsdp2", safe={"fallback": tmp_path / "own.json"}))


@pytest.mark.core
def test_the_private_parts_that_we_need_are_there():
    assert run(version_check.check.__wrapped__, 1) == [None]


@pytest.mark.parametrize(
    ("table", "change", "message"),
    [
        ("SUPPORTED", {"torch": ">=99"}, "pip install 'torch>=99'"),
        ("PRIVATE_PARTS", {"transformers": ["Trainer._moved"]}, "no longer has transformers.Trainer._moved"),
    ],
)
def test_an_unsupported_stack(monkeypatch, table, change, message):
    monkeypatch.setattr(version_check, table, change)
    with pytest.raises(UnsupportedSetupError, match=message):
        version_check.check.__wrapped__()


def test_a_scripts_own_option_that_begins_like_ours_is_left_alone():
    words = ["--fsdp_safetensors", "--fsdp-safety=high"]
    assert flags.take_from([*words, "--fsdp_safe"]) == ({"fsdp_safe": True}, words)
    assert flags.read({"fsdp_safetensors": True}) == flags.from_environment({"FSDP_SAFETENSORS": "1"}) == {}
