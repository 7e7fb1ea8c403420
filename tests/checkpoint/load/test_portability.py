"""A checkpoint continues on another number of ranks and another backend, with its optimizer."""

import pytest
import torch

from tests.support import models
from tests.support.ranks import run
from tests.support.training import assert_close, reference, train, trained
from trainer_fsdp_fix.hf.trainer.data.global_batch import batch_advice

pytestmark = pytest.mark.training


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return reference(tmp_path_factory.mktemp("whole"), "single")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        pytest.param(("fsdp2", 2), ("fsdp2", 3), marks=pytest.mark.core),
        (("fsdp1", 3), ("fsdp1", 2)),
        (("fsdp2", 3), ("single", 1)),
        pytest.param(("fsdp1", 2), ("fsdp2", 3), marks=pytest.mark.core),
        (("fsdp2", 2), ("fsdp1-flat", 3)),
        (("fsdp1-flat", 2), ("ddp", 3)),
        (("ddp", 2), ("fsdp2", 2)),
        (("single", 1), ("fsdp1", 2)),
        pytest.param(("fsdp2", 2), ("zero3", 3), marks=[pytest.mark.core, pytest.mark.smoke]),
        (("fsdp1", 3), ("zero2_offload", 2)),
        (("zero3_offload", 2), ("fsdp2", 3)),
        (("zero2", 3), ("zero1", 2)),
        (("zero3", 2), ("single", 1)),
        (("hsdp", None), ("hybrid", None)),
    ],
    ids=str,
)
def test_continues_as_if_uninterrupted(tmp_path, whole, first, second):
    reference(tmp_path, first[0], ranks=first[1], stop=3)
    resumed = trained(tmp_path, second[0], ranks=second[1], resume=True)
    assert_close(resumed, whole)
    assert not [text for result in resumed for text in result.warnings if "batch" in text]


@pytest.mark.parametrize("backend", ["fsdp1-flat", "zero3"])
def test_padding_in_the_optimizers_state_is_zero_though_no_file_has_it(tmp_path, backend):
    def job():
        torch.use_deterministic_algorithms(True)  # Uninitialised memory is then full of NaN.
        return train(tmp_path, backend, resume=True, max_steps=4).state["slots"]

    reference(tmp_path, "single", stop=3)
    for slots in run(job, 3):
        assert slots and all(one["exp_avg"].isfinite().all() for one in slots)


def test_the_comparison_notices_a_lost_optimizer(tmp_path, whole):
    trained(tmp_path, "single", stop=3, save_only_model=True)
    resumed = trained(tmp_path, "fsdp2", resume=True, safe={"allow_fresh_optimizer": True})
    assert any("start anew" in text for text in resumed[0].warnings)
    with pytest.raises(AssertionError, match="not close"):
        assert_close(resumed, whole)


def test_accumulation_makes_up_for_fewer_ranks_on_a_stream(tmp_path):
    options = {"data": models.stream, "per_device_train_batch_size": 6, "max_steps": 7, "save_steps": 5}
    whole = trained(tmp_path, "fsdp2", **options)
    resumed = trained(tmp_path, "single", resume=tmp_path / "checkpoint-5", gradient_accumulation_steps=2, **options)
    assert_close(resumed, whole, resumed_at=5)


@pytest.mark.core
def test_one_warning_when_the_global_batch_changes(tmp_path):
    reference(tmp_path, "fsdp2", stop=3)
    resumed = trained(tmp_path, "fsdp2", resume=True, per_device_train_batch_size=2)
    (warning,) = (text for result in resumed for text in result.warnings if "batch" in text)
    assert "was 12 and is now 4" in warning
    assert "Set gradient_accumulation_steps=3" in warning


@pytest.mark.parametrize(
    ("wanted", "per_device", "replicas", "advice"),
    [
        (64, 4, 4, "Set gradient_accumulation_steps=4 "),
        (12, 6, 3, "Set per_device_train_batch_size=4 and gradient_accumulation_steps=1 "),
        (8, 4, 3, "No setting gives 8 on 3 ranks"),
    ],
)
def test_batch_advice(wanted, per_device, replicas, advice):
    assert batch_advice(wanted, per_device, replicas).startswith(advice)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["fsdp1", "fsdp2"])
def test_wrapper_prefixes_on_at_the_save_and_off_at_the_load(tmp_path, whole, backend):
    wrappers = {"fsdp_config": {"activation_checkpointing": True}, "torch_compile_backend": "eager"}
    trained(tmp_path, backend, stop=3, model=lambda: models.llama(use_cache=False), **wrappers)
    assert_close(trained(tmp_path, "ddp", resume=True), whole)


def test_groups_that_differ_between_backends_are_reported(tmp_path):
    trained(tmp_path, "fsdp2", stop=3, weight_decay=0.1)
    resumed = trained(tmp_path, "fsdp1-flat", resume=True, weight_decay=0.1)
    (warning,) = (text for text in resumed[0].warnings if "parameter groups differ" in text)
    assert "weight_decay becomes 0.1 for model.norm.weight, model.layers.0.input_layernorm.weight" in warning
