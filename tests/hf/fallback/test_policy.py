import dataclasses

import pytest

from trainer_fsdp_fix import FSDPSafeConfig, UnsupportedSetupError
from trainer_fsdp_fix.hf.fallback.memory_estimate import Hardware, ModelSize
from trainer_fsdp_fix.hf.fallback.policy import decide

A40S = Hardware(("NVIDIA A40",), 48 * 10**9, 512 * 10**9, 4, 4)
AUTO = FSDPSafeConfig()


def size(billions, share=1.0):
    return ModelSize(int(billions * 1e9), int(billions * share * 1e9), 500_000_000)


def on(**changes):
    return dataclasses.replace(A40S, **changes)


@pytest.mark.parametrize(
    ("model", "hardware", "choice"),
    [
        (size(3), A40S, "zero2"),
        (size(8, 0.01), A40S, "zero2"),
        (size(7.5), A40S, "zero3"),
        (size(13), A40S, "zero2_offload"),
        (size(13), on(ranks=16), "zero3"),
        (size(13), on(host_memory=64 * 10**9), None),
        (size(70, 0.01), A40S, None),
        (None, A40S, "zero3"),
    ],
)
def test_the_first_config_that_fits(model, hardware, choice):
    decision = decide(AUTO, hardware, model)
    assert decision.choice == choice
    assert "NVIDIA A40" in decision.message
    assert 'fallback="never"' in decision.message


@pytest.mark.parametrize(
    ("name", "listed"), [("NVIDIA A40-48Q", True), ("NVIDIA RTX A4000", False), ("NVIDIA H100", False)]
)
def test_only_listed_gpus(name, listed):
    assert bool(decide(AUTO, on(gpu_names=(name,)), size(1)).choice) == listed
    assert decide(FSDPSafeConfig(fallback_gpus="a4000, H100, A40"), on(gpu_names=(name,)), size(1)).choice == "zero2"


def test_never():
    assert decide(FSDPSafeConfig(fallback="never"), A40S, size(1), "boom") == (None, None)


def test_without_deepspeed():
    bare = on(has_deepspeed=False)
    assert decide(AUTO, bare, size(1)).choice is None
    assert decide(AUTO, bare, size(1)).message.startswith("Staying on FSDP")
    for config, failure in ((AUTO, "boom"), (FSDPSafeConfig(fallback="zero3"), None)):
        with pytest.raises(UnsupportedSetupError, match="pip install deepspeed"):
            decide(config, bare, size(1), failure)
