"""FSDP's and DeepSpeed's settings, as people write them."""

import base64
import json
import os

import pytest

from tests.support import models
from tests.support.backends import zero_config
from tests.support.ranks import failure
from tests.support.training import assert_close, names_in, train, trained

pytestmark = pytest.mark.training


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
