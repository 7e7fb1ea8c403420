"""The estimates of memory and of a checkpoint's size, compared with what real ranks hold."""

import dataclasses

import pytest
import torch
from transformers import TrainerCallback

from tests.hf.fallback.storage_meter import StorageMeter
from tests.support import models
from tests.support.backends import zero_config
from tests.support.ranks import run
from tests.support.training import make_trainer
from trainer_fsdp_fix.hf.fallback.activations import Batch, training_activations
from trainer_fsdp_fix.hf.fallback.memory_estimate import (
    Hardware,
    ModelSize,
    Setup,
    Strategy,
    checkpoint_size,
    estimate,
)
from trainer_fsdp_fix.hf.fallback.model_size import describe_model, describe_widths

# ZeRO's buffers, about as small beside this model as the bundled ones are beside a model of 8 billion parameters.
BUFFERS = {"sub_group_size": 30_000, "stage3_prefetch_bucket_size": 5_000}
BUFFERS |= {"stage3_max_live_parameters": 100_000, "stage3_max_reuse_distance": 100_000}
CPUS = Hardware((), 0, 0, ranks=2, ranks_per_node=2)


def build(**changes):
    sizes = {"hidden_size": 128, "intermediate_size": 448, "num_hidden_layers": 3, "vocab_size": 500}
    return models.llama(**sizes | changes, tie_word_embeddings=False)


class MeterSecondStep(TrainerCallback):
    """The first step is not a typical one: the optimizer has no state yet."""

    def __init__(self, meter):
        self.meter = meter

    def on_step_begin(self, args, state, control, **kwargs):
        self.meter.is_counting = state.global_step == 1

    def on_step_end(self, args, state, control, **kwargs):
        self.meter.is_counting = False


def measured_peak(folder, backend, **options):
    """The most bytes that a rank's tensors take in a step."""
    options = {"model": build, "bf16": True, "save_strategy": "no", "per_device_train_batch_size": 1} | options

    def job():
        with StorageMeter() as meter:
            trainer = make_trainer(folder, backend, max_steps=2, safe={"check_layout": False}, **options)
            trainer.add_callback(MeterSecondStep(meter))
            trainer.train()
        return meter.peak

    return max(run(job, 1 if backend == "single" else 2))


@pytest.mark.training
@pytest.mark.parametrize("accumulation", [pytest.param(1, marks=pytest.mark.slow), 2])
@pytest.mark.parametrize("strategy", Strategy, ids=lambda strategy: strategy.value)
@pytest.mark.slow_cases("zero3_offload-2", "zero2_offload-2")
def test_the_state_against_a_real_step(tmp_path, strategy, accumulation):
    """With a batch of 8 tokens, activations are next to nothing. On the CPU, what is offloaded lies beside the rest."""
    setup, options = Setup(accumulates=accumulation > 1), {"gradient_accumulation_steps": accumulation}
    if strategy.zero_stage:
        options["deepspeed"] = zero_config(strategy.value, **BUFFERS if strategy.zero_stage == 3 else {})
        setup = dataclasses.replace(setup, zero_settings=options["deepspeed"]["zero_optimization"])
    needed = estimate(strategy, describe_model(build()), setup, CPUS)
    measured = measured_peak(tmp_path, "fsdp2" if strategy is Strategy.FSDP else strategy.value, **options)
    assert needed.gpu + needed.host / 2 == pytest.approx(measured, rel=0.1)


@pytest.mark.training
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_peak_against_a_real_step_in_pure_bf16(tmp_path, checkpointing):
    def model():
        return build(hidden_size=32, intermediate_size=112, vocab_size=200).bfloat16()

    batch = Batch(size=48, sequence_length=models.LENGTH)
    activations = training_activations(describe_widths(model()), batch, 2, checkpointing=checkpointing)
    alone = dataclasses.replace(CPUS, ranks=1)
    needed = estimate(Strategy.DDP, describe_model(model()), Setup(master_bytes=2), alone)
    options = {"per_device_train_batch_size": batch.size, "gradient_checkpointing": checkpointing}
    measured = measured_peak(tmp_path, "single", model=model, bf16=False, **options)
    assert needed.peak(activations) == pytest.approx(measured, rel=0.1)


@pytest.mark.training
def test_the_size_of_a_checkpoint(tmp_path):
    run(lambda: make_trainer(tmp_path, "fsdp2", model=build, max_steps=1).train() and None)
    on_disk = sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors"))
    assert on_disk == pytest.approx(checkpoint_size(describe_model(build()), Setup()), rel=0.02)


def test_fsdp_keeps_whole_gradients_unless_it_syncs_each_batch():
    size, many = ModelSize(10**9, 10**9, 0, 0), dataclasses.replace(CPUS, ranks=100)
    setups = (Setup(), Setup(accumulates=True), Setup(accumulates=True, sync_each_batch=True))
    assert [estimate(Strategy.FSDP, size, setup, many).gpu_at_loss / 1e9 for setup in setups] == [0.12, 2.12, 0.16]


def test_pinned_buffers_are_rounded_up_to_powers_of_two():
    count = 2**30 + 2  # A rank's share is just past a power of two.
    gpus = Hardware(("A40",), 0, 0, ranks=2, ranks_per_node=1)
    host = estimate(Strategy.ZERO2_OFFLOAD, ModelSize(count, count, 0, 0), Setup(), gpus).host
    assert host == pytest.approx(count / 2 * (2 * (4 + 4 + 2) + 8))


def test_a_token_passes_through_only_its_own_experts():
    with torch.device("meta"):
        mixtral = models.mixtral()
    hidden, inner, config = 12, 20, mixtral.config
    attention, router = 4 * 2 * hidden, hidden + config.num_local_experts
    experts = config.num_experts_per_tok * 3 * (hidden + inner)
    assert describe_widths(mixtral).features == pytest.approx(2 * (attention + router + experts), rel=0.1)
