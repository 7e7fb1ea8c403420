import dataclasses

import pytest

from trainer_fsdp_fix import FSDPSafeConfig, UnsupportedSetupError
from trainer_fsdp_fix.hf.fallback.memory_estimate import Hardware, ModelSize, Setup
from trainer_fsdp_fix.hf.fallback.policy import Conflict, Run, decide_as_named, decide_automatically, reason_to_switch

A40S = Hardware(("NVIDIA A40",), 48 * 10**9, 512 * 10**9, 4, 4, deepspeed_version="0.20.0+abc")
REASON = "the GPUs are NVIDIA A40"


def job(billions, share=1.0, conflicts=(), **setup):
    layer = min(500_000_000, int(billions * 1e8))
    size = ModelSize(int(billions * 1e9), int(billions * share * 1e9), layer, layer)
    return Run(size, Setup(**setup), conflicts=conflicts)


def on(**changes):
    return dataclasses.replace(A40S, **changes)


@pytest.mark.parametrize(
    ("run", "hardware", "outcome"),
    [
        (job(0.5), A40S, "(zero2)"),
        (job(1, 0.01), A40S, "(zero2)"),
        (job(13, 0.01), on(ranks=8), "(zero3)"),
        (job(8), A40S, "zero3 would need 8.2 GB more of each GPU than FSDP"),
        (job(8), on(ranks=32), "(zero3)"),
        (job(8, accumulates=True), A40S, "(zero3)"),
        (job(8, accumulates=True, sync_each_batch=True), A40S, "(zero3)"),
        (job(8, accumulates=True, sync_each_batch=True, master_bytes=2), A40S, "more of each GPU"),
        (job(8, 0.01, fsdp_reshards=False), A40S, "(zero2)"),
        (job(2, fsdp_shards=1), A40S, "(zero2)"),
        (job(13), A40S, "more of each GPU"),
        (job(13, fsdp_offloads=True), A40S, "(zero3_offload)"),
        (job(13, fsdp_offloads=True), on(host_memory=64 * 10**9), "zero3_offload would not fit in memory"),
        (job(70, 0.01), on(ranks=8), "first move all 140.0 GB of weights to each GPU"),
        (Run(None, Setup()), A40S, "its size is not known"),
        (job(0.5), on(deepspeed_version=None), "pip install deepspeed"),
        (job(0.5), on(deepspeed_version="0.19.9"), "needs DeepSpeed 0.20 on every node"),
        (job(0.5, conflicts=(Conflict("it breaks"),)), A40S, "but it breaks."),
        (job(0.5, conflicts=(Conflict("it breaks", stage=3),)), A40S, "(zero2)"),
        (job(13, 0.01, conflicts=(Conflict("it breaks", stage=3),)), A40S, "it breaks, and zero2 would need"),
    ],
)
def test_a_job_keeps_its_memory(run, hardware, outcome):
    decision = decide_automatically(REASON, hardware, run)
    assert outcome in decision.message
    assert decision.choice == (outcome.strip("()") if outcome.startswith("(") else None)
    assert REASON in decision.message
    assert 'fallback="never"' in decision.message


def test_if_fsdp_is_broken_any_config_that_fits_will_do_but_offload():
    for run in (job(8), Run(None, Setup())):
        assert decide_automatically("boom", A40S, run, fsdp_works=False).choice == "zero3"
    for run, hardware in ((job(13), A40S), (job(1), on(deepspeed_version="0.16.9"))):
        with pytest.raises(UnsupportedSetupError, match="boom, but"):
            decide_automatically("boom", hardware, run, fsdp_works=False)


@pytest.mark.parametrize(
    ("name", "listed"), [("NVIDIA A40-48Q", True), ("NVIDIA RTX A4000", False), ("NVIDIA H100", False)]
)
def test_only_listed_gpus(name, listed):
    assert bool(reason_to_switch(FSDPSafeConfig(), on(gpu_names=(name,)), None)) == listed
    assert name in reason_to_switch(FSDPSafeConfig(fallback_gpus="a4000, H100, A40"), on(gpu_names=(name,)), None)


def test_a_named_config_gives_way_only_to_what_could_not_train():
    risky, fatal = (job(70, conflicts=(Conflict("it breaks", 3, is_fatal),)) for is_fatal in (False, True))
    assert decide_as_named("mine.json", 3, on(deepspeed_version="0.16.9"), risky).choice == "mine.json"
    assert decide_as_named("mine.json", 2, A40S, fatal).choice == "mine.json"
    assert decide_as_named("mine.json", 3, A40S, fatal).message.startswith("Staying on FSDP")
    with pytest.raises(UnsupportedSetupError, match="it breaks"):
        decide_as_named("mine.json", 3, A40S, dataclasses.replace(fatal, asks_for_fsdp=False))
    with pytest.raises(UnsupportedSetupError, match="pip install deepspeed"):
        decide_as_named("zero3", 3, on(deepspeed_version=None), job(1))
