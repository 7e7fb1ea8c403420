"""The logic of `plan`: which strategies fit a model on some GPUs, and the command that launches the best of them.

The command's `--help` imports this module, so torch and transformers are imported only where a model is measured.
"""

import dataclasses
import itertools
import shlex
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any, NamedTuple

from trainer_fsdp_fix.config import FSDPSafeConfig, bundled_config
from trainer_fsdp_fix.hf.fallback.activations import Batch, TokenWidths, inference_activations, training_activations
from trainer_fsdp_fix.hf.fallback.memory_estimate import (
    FP32_BYTES,
    Estimate,
    Fit,
    Hardware,
    ModelSize,
    Setup,
    Strategy,
    checkpoint_size,
    estimate,
)
from trainer_fsdp_fix.hf.fallback.policy import Run, first_listed_gpu, select_config
from trainer_fsdp_fix.messages import readable_size

if TYPE_CHECKING:
    from torch import nn

GPU_GIGABYTES = {
    "A10": 24,
    "A40": 48,
    "A100": 80,
    "A100-40GB": 40,
    "A6000": 48,
    "H100": 80,
    "H200": 141,
    "L4": 24,
    "L40S": 48,
}
USUAL_SEQUENCE_LENGTH = 2048
_BF16_BYTES = 2
# What a copy between a GPU and pinned memory can reach over PCIe 4.0 x16, in bytes per second.
_PCIE_SPEED = 25e9
_SYNC_EACH_BATCH = '{"gradient_accumulation_kwargs": {"sync_each_batch": true}}'


class Workload(Enum):
    """What is done with the model. The values are printed, and are keys of `--json`."""

    FULL_TUNING = "full tuning"
    LORA = "LoRA"
    QLORA = "QLoRA"
    INFERENCE = "inference"


class Model(NamedTuple):
    """A model in bf16, as the estimate sees it."""

    sizes: dict[Workload, ModelSize]
    widths: TokenWidths
    usual_sequence_length: int


@dataclass(frozen=True)
class Recipe:
    """How a job trains. `plan_workload` chooses `activation_checkpointing` and `sync_each_batch` if they are `None`."""

    batch: Batch
    accumulation: int = 1
    pure_bf16: bool = False
    optimizer_8bit: bool = False
    activation_checkpointing: bool | None = None
    sync_each_batch: bool | None = None

    @property
    def setup(self) -> Setup:
        return Setup(
            master_bytes=_BF16_BYTES if self.pure_bf16 else FP32_BYTES,
            low_bit_optimizer=self.optimizer_8bit,
            accumulates=self.accumulation > 1,
            sync_each_batch=bool(self.sync_each_batch),
        )


class StepMemory(NamedTuple):
    """The bytes that one step takes under one strategy."""

    state: Estimate
    activations: float
    """On each GPU, with the logits."""

    @property
    def peak(self) -> float:
        """The most that tensors take on each GPU."""
        return self.state.peak(self.activations)


@dataclass(frozen=True)
class WorkloadPlan:
    """What one workload needs on the given hardware."""

    workload: Workload
    size: ModelSize
    recipe: Recipe
    hardware: Hardware
    memory: dict[Strategy, StepMemory]

    def fit(self, strategy: Strategy) -> Fit:
        """Return whether a strategy fits."""
        return self.memory[strategy].state.fit(self.hardware, self.memory[strategy].activations)

    def drawbacks(self, strategy: Strategy) -> tuple[bool, bool, Fit]:
        """Return a key that sorts the best strategy first. A tight fit on the GPUs is better than offload."""
        return self.fit(strategy) is Fit.NO, strategy.offloads, self.fit(strategy)

    @property
    def choice(self) -> Strategy | None:
        """The strategy to use, or `None` if none fits."""
        best = min(Strategy, key=self.drawbacks)
        return None if self.fit(best) is Fit.NO else best

    @property
    def checkpoint_bytes(self) -> int:
        """The size of one checkpoint, or 0 for a workload that saves nothing."""
        if not self.size.trainable:
            return 0
        setup = self.recipe.setup
        if self.choice and self.choice.zero_stage:
            setup = dataclasses.replace(setup, master_bytes=FP32_BYTES)
        return checkpoint_size(self.size, setup, adapters_only=self.workload is not Workload.FULL_TUNING)


def measure(model: Any, lora_rank: int = 16) -> Model:
    """Measure a transformers model, which may be on the meta device, as each workload uses it."""
    from trainer_fsdp_fix.hf.fallback.model_size import config_size, describe_model, describe_widths

    size = dataclasses.replace(describe_model(model), frozen_value_bytes=_BF16_BYTES)
    adapter_size = lora_parameters(model, lora_rank)
    lora = dataclasses.replace(size, total=size.total + adapter_size, trainable=adapter_size)
    quantized = sum(weight.numel() for weight in {layer.weight for layer in _linears(model)})  # Some may be tied.
    sizes = {
        Workload.FULL_TUNING: dataclasses.replace(size, trainable=size.total),
        Workload.LORA: lora,
        Workload.QLORA: dataclasses.replace(lora, quantized=quantized),
        Workload.INFERENCE: dataclasses.replace(size, trainable=0),
    }
    longest = config_size(model.config.get_text_config(), "max_position_embeddings") or USUAL_SEQUENCE_LENGTH
    return Model(sizes, describe_widths(model), min(longest, USUAL_SEQUENCE_LENGTH))


def lora_parameters(model: "nn.Module", rank: int) -> int:
    """Return how many parameters LoRA adds if it targets every linear layer in the model's blocks."""
    return rank * sum(sum(layer.weight.shape) for layer in _linears(model))


def _linears(model: "nn.Module") -> set[Any]:
    from torch import nn
    from transformers.pytorch_utils import Conv1D

    from trainer_fsdp_fix.hf.fallback.model_size import layers_of

    return {
        module for layer in layers_of(model) for module in layer.modules() if isinstance(module, nn.Linear | Conv1D)
    }


def step_memory(model: Model, workload: Workload, strategy: Strategy, recipe: Recipe, hardware: Hardware) -> StepMemory:
    """Estimate the state, the activations and the logits of one step."""
    if workload is Workload.INFERENCE:
        activations = inference_activations(model.widths, recipe.batch, _BF16_BYTES)
    else:
        checkpointing = bool(recipe.activation_checkpointing)
        activations = training_activations(model.widths, recipe.batch, _BF16_BYTES, checkpointing=checkpointing)
    return StepMemory(estimate(strategy, model.sizes[workload], recipe.setup, hardware), activations)


def plan_workload(model: Model, workload: Workload, recipe: Recipe, hardware: Hardware) -> WorkloadPlan:
    """Estimate every strategy for one workload.

    Activation checkpointing and `sync_each_batch` cost time. Where the recipe leaves them open, they are turned on only
    if that gives a better fit, or if nothing fits.
    """
    if workload is Workload.INFERENCE:
        recipe = Recipe(recipe.batch, activation_checkpointing=False)
    checkpointing = [False, True] if recipe.activation_checkpointing is None else [recipe.activation_checkpointing]
    is_open = recipe.sync_each_batch is None and recipe.accumulation > 1
    syncing = [False, True] if is_open else [bool(recipe.sync_each_batch)]
    plans = []
    for checkpoints, syncs in itertools.product(checkpointing, syncing):
        option = dataclasses.replace(recipe, activation_checkpointing=checkpoints, sync_each_batch=syncs)
        memory = {strategy: step_memory(model, workload, strategy, option, hardware) for strategy in Strategy}
        plans.append(WorkloadPlan(workload, model.sizes[workload], option, hardware, memory))
    fitting = [(plan, plan.choice) for plan in plans if plan.choice]
    return min(fitting, key=lambda pair: _rank_of(*pair))[0] if fitting else plans[-1]


def _rank_of(plan: WorkloadPlan, strategy: Strategy) -> tuple[object, ...]:
    """Return a key that sorts the best plan first. FSDP with `sync_each_batch` sends no more than ZeRO always does."""
    return plan.drawbacks(strategy), plan.recipe.activation_checkpointing, list(Strategy).index(strategy)


def advice(plan: WorkloadPlan) -> list[str]:
    """Return what the user should know beside the launch line."""
    if not plan.size.trainable:
        return []
    recipe, choice = plan.recipe, plan.choice
    notes = []
    if choice is None or choice.offloads or plan.fit(choice) is Fit.TIGHT:
        remedies = ["more GPUs", "a smaller --batch-size or --seq-length"]
        if plan.workload is Workload.FULL_TUNING and not recipe.optimizer_8bit:
            remedies.append("--optimizer-8bit")
        if not recipe.activation_checkpointing:
            remedies.append("--activation-checkpointing")
        notes.append(f"For more room on the GPUs, try: {'; '.join(remedies)}.")
    if choice is Strategy.FSDP:
        notes += _advice_on_fsdp(plan)
    if recipe.pure_bf16 and plan.workload is Workload.FULL_TUNING:
        notes.append(
            "Load the model in bf16. Small updates are then rounded away, except under ZeRO, which keeps fp32."
        )
    if plan.workload is Workload.QLORA and choice not in (None, Strategy.DDP):
        notes.append("To shard 4-bit weights, load them with bnb_4bit_quant_storage=torch.bfloat16.")
    if plan.workload is Workload.FULL_TUNING or (choice and choice.offloads):
        # Gradients leave in fp32, and the new weights come back in bf16.
        moved = plan.size.trainable / plan.hardware.ranks * (FP32_BYTES + _BF16_BYTES)
        notes.append(
            f"Offload is slow: at each step a GPU moves {readable_size(moved)} over PCIe, which takes "
            f"{moved / _PCIE_SPEED:.1f} s at best, and waits for AdamW on the CPU. zero3_offload also fetches the "
            "weights for every pass."
        )
    return notes


def _advice_on_fsdp(plan: WorkloadPlan) -> list[str]:
    notes, hardware, setup = [], plan.hardware, plan.recipe.setup
    accumulating = estimate(Strategy.FSDP, plan.size, dataclasses.replace(setup, accumulates=True), hardware)
    if accumulating.fit(hardware, plan.memory[Strategy.FSDP].activations) > plan.fit(Strategy.FSDP):
        whole = readable_size(plan.size.trainable * _BF16_BYTES)
        notes.append(f"With gradient accumulation, FSDP keeps whole gradients ({whole}). Plan it with --accumulation.")
    may_switch = first_listed_gpu(hardware.gpu_names, FSDPSafeConfig().fallback_gpus) and not plan.size.quantized
    if may_switch and (strategy := select_config(Run(plan.size, setup), hardware).strategy):
        notes.append(f"On these GPUs the fallback switches this run to {strategy.value} if DeepSpeed is installed.")
    return notes


def launch_command(strategy: Strategy, hardware: Hardware, recipe: Recipe) -> str:
    """Return the command line that trains with `strategy`. For several nodes, the user fills in RANK and HOST."""
    nodes = hardware.ranks // hardware.ranks_per_node
    if strategy is Strategy.FSDP:
        config = bundled_config("fsdp_multi_node" if nodes > 1 else "fsdp_one_node")
        parts = [f"accelerate launch --config_file {shlex.quote(config)} --num_processes {hardware.ranks}"]
        if nodes > 1:
            parts.append(f"--num_machines {nodes} --machine_rank RANK --main_process_ip HOST")
        if recipe.pure_bf16:
            parts.append("--mixed_precision no")
    else:
        parts = [f"torchrun --nproc-per-node {hardware.ranks_per_node}"]
        if nodes > 1:
            parts.append(f"--nnodes {nodes} --node-rank RANK --master-addr HOST")
    parts += ["-m trainer_fsdp_fix run train.py ...", *_training_flags(strategy, recipe), "--fsdp_safe"]
    if strategy.zero_stage:
        parts.append(f"--deepspeed {shlex.quote(bundled_config(strategy.value))}")
    return " ".join(parts)


def _training_flags(strategy: Strategy, recipe: Recipe) -> list[str]:
    flags = [f"--per_device_train_batch_size {recipe.batch.size}"]  # Trainer's default is 8.
    if recipe.accumulation > 1:
        flags.append(f"--gradient_accumulation_steps {recipe.accumulation}")
    if recipe.sync_each_batch and strategy is Strategy.FSDP:
        flags.append(f"--accelerator_config {shlex.quote(_SYNC_EACH_BATCH)}")
    if recipe.activation_checkpointing:
        flags.append("--gradient_checkpointing")  # The one spelling that transformers 4 and 5 both take.
    if recipe.optimizer_8bit and not strategy.offloads:
        # bitsandbytes' optimizers cannot step under FSDP2, and torchao's can.
        flags.append(f"--optim {'adamw_torch_8bit' if strategy is Strategy.FSDP else 'adamw_bnb_8bit'}")
    if strategy.zero_stage or not recipe.pure_bf16:
        flags.append("--bf16")
    return flags
