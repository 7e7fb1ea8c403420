"""The logic of `plan`: which strategies fit a model on some GPUs, and the command that launches the best of them.

The command's `--help` imports this module, so torch and transformers are imported only where a model is measured.
"""

import dataclasses
import shlex
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING

from trainer_fsdp_fix.config import bundled_config
from trainer_fsdp_fix.errors import NoCheckpointError
from trainer_fsdp_fix.hf.fallback.memory_estimate import (
    Estimate,
    Hardware,
    ModelSize,
    Strategy,
    checkpoint_size,
    estimate,
)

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
_BF16_BYTES = 2
_RUN_SCRIPT = "-m trainer_fsdp_fix run train.py ... --bf16 --fsdp_safe"


class Workload(StrEnum):
    """What is done with the model. The values are printed, and are keys of `--json`."""

    FULL_TUNING = "full tuning"
    LORA = "LoRA"
    INFERENCE = "inference"


@dataclass(frozen=True)
class WorkloadPlan:
    """What one workload needs on the given hardware."""

    estimates: dict[Strategy, Estimate]
    fitting: list[Strategy]
    """The strategies that fit in memory, in order of preference."""
    checkpoint_bytes: int
    """0 for a workload that saves nothing."""
    launch_command: str | None
    """The command line for `choice`."""

    @property
    def choice(self) -> Strategy | None:
        """The strategy to use, or `None` if none fits."""
        return self.fitting[0] if self.fitting else None


def sizes_by_workload(model_name: str, lora_rank: int) -> dict[Workload, ModelSize]:
    """Return the size in bf16 of a model on the Hub or in a folder, as each workload uses it. Only its config is read.

    Raises:
        NoCheckpointError: There is no config, or transformers does not know its model.
    """
    from trainer_fsdp_fix.hf.fallback.hardware import describe_model
    from trainer_fsdp_fix.hf.weights.from_config import meta_model

    try:
        model = meta_model(model_name)
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise NoCheckpointError(f"no model config can be read from {model_name}: {cause}") from error
    size = describe_model(model, _BF16_BYTES)
    adapter_size = lora_parameters(model, lora_rank)
    return {
        Workload.FULL_TUNING: dataclasses.replace(size, trainable=size.total),
        Workload.LORA: dataclasses.replace(size, total=size.total + adapter_size, trainable=adapter_size),
        Workload.INFERENCE: dataclasses.replace(size, trainable=0),
    }


def lora_parameters(model: "nn.Module", rank: int) -> int:
    """Return how many parameters LoRA adds if it targets every linear layer in the model's blocks."""
    from torch import nn
    from transformers.pytorch_utils import Conv1D

    from trainer_fsdp_fix.hf.fallback.hardware import repeated_blocks

    # A set, because blocks may be nested in one another, as experts are in a layer.
    layers = {
        layer for block in repeated_blocks(model) for layer in block.modules() if isinstance(layer, nn.Linear | Conv1D)
    }
    return rank * sum(sum(layer.weight.shape) for layer in layers)


def plan_workload(workload: Workload, size: ModelSize, hardware: Hardware) -> WorkloadPlan:
    """Estimate every strategy's memory for one workload, and choose the first that fits."""
    estimates = {strategy: estimate(strategy, size, hardware) for strategy in Strategy}
    fitting = [strategy for strategy, needed in estimates.items() if needed.fits(hardware)]
    return WorkloadPlan(
        estimates,
        fitting,
        checkpoint_bytes=checkpoint_size(size, adapters_only=workload is Workload.LORA) if size.trainable else 0,
        launch_command=launch_command(fitting[0], hardware) if fitting else None,
    )


def launch_command(strategy: Strategy, hardware: Hardware) -> str:
    """Return the command line that trains with `strategy`. For several nodes, the user fills in RANK and HOST."""
    nodes = hardware.ranks // hardware.ranks_per_node
    if strategy is Strategy.FSDP:
        config = bundled_config("fsdp_multi_node" if nodes > 1 else "fsdp_one_node")
        parts = [f"accelerate launch --config_file {shlex.quote(config)} --num_processes {hardware.ranks}"]
        if nodes > 1:
            parts.append(f"--num_machines {nodes} --machine_rank RANK --main_process_ip HOST")
    else:
        parts = [f"torchrun --nproc-per-node {hardware.ranks_per_node}"]
        if nodes > 1:
            parts.append(f"--nnodes {nodes} --node-rank RANK --master-addr HOST")
    parts.append(_RUN_SCRIPT)
    if strategy not in (Strategy.DDP, Strategy.FSDP):
        parts.append(f"--deepspeed {shlex.quote(bundled_config(strategy))}")
    return " ".join(parts)
