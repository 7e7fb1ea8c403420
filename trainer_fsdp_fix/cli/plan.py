"""`plan`: which way of training fits a model on some GPUs."""

import dataclasses
from typing import Any

import click

from trainer_fsdp_fix.cli.output import MisuseError, json_option, print_json, print_table
from trainer_fsdp_fix.config import bundled_config
from trainer_fsdp_fix.hf.fallback import memory_estimate
from trainer_fsdp_fix.hf.fallback.memory_estimate import Hardware, ModelSize
from trainer_fsdp_fix.messages import readable_size, suggestion

# Gigabytes.
_GPUS = {"A10": 24, "A40": 48, "A100": 80, "A100-40GB": 40, "A6000": 48, "H100": 80, "H200": 141, "L4": 24, "L40S": 48}


@click.command()
@click.argument("model")
@click.option("--gpu", default="A40", show_default=True, help=f"One of {', '.join(_GPUS)}.")
@click.option("--gpus", type=click.IntRange(1), default=4, show_default=True, help="In all nodes together.")
@click.option("--nodes", type=click.IntRange(1), default=1, show_default=True)
@click.option("--gpu-memory", type=click.FloatRange(0, min_open=True), help="GB, for a GPU that is not listed.")
@click.option("--host-memory", type=click.FloatRange(0), default=256, show_default=True, help="GB in each node.")
@click.option("--lora-rank", type=click.IntRange(1), default=16, show_default=True, help="On every linear layer.")
@json_option
def plan(
    model: str,
    gpu: str,
    gpus: int,
    nodes: int,
    gpu_memory: float | None,
    host_memory: float,
    lora_rank: int,
    as_json: bool,
) -> None:
    """Estimate memory and checkpoint size for MODEL, a Hub name or a folder. Only its config is read."""
    name = gpu.upper().removeprefix("NVIDIA").strip()
    if not (gpu_memory or name in _GPUS):
        raise MisuseError(f"the memory of {gpu} is not known.{suggestion(name, _GPUS)} Give it with --gpu-memory.")
    if gpus % nodes:
        raise MisuseError(f"{gpus} GPUs do not divide among {nodes} nodes. --gpus counts all of them.")
    hardware = Hardware((name,), int((gpu_memory or _GPUS[name]) * 1e9), int(host_memory * 1e9), gpus, gpus // nodes)
    sizes = _sizes(model, lora_rank)
    workloads = {workload: _plan_for(workload, size, hardware) for workload, size in sizes.items()}
    if as_json:
        print_json({"model": model, "parameters": sizes["full tuning"].total, "uses": workloads})
        return
    click.echo(f"{model}: {sizes['full tuning'].total:,} parameters in bf16, on {gpus} x {name}.")
    click.echo(f"A way fits if its state leaves {1 - memory_estimate.GPU_SHARE:.0%} of each GPU to activations.")
    for workload, found in workloads.items():
        saves = f" (checkpoints of {readable_size(found['checkpoint'])})" if found["checkpoint"] else ""
        click.echo(f"\nFor {workload}{saves}:")
        rows = [
            (strategy, readable_size(o["gpu"]), readable_size(o["host"]), "yes" if o["fits"] else "no")
            for strategy, o in found["ways"].items()
        ]
        print_table(("way", "each GPU", "each host", "fits"), rows)
        click.echo(f"Use {found['choice']}: {found['launch']}" if found["choice"] else "Nothing fits: add GPUs.")


def _sizes(name: str, lora_rank: int) -> dict[str, ModelSize]:
    from trainer_fsdp_fix.hf.fallback.hardware import describe_model
    from trainer_fsdp_fix.hf.weights.from_config import meta_model
    from trainer_fsdp_fix.tools.plan import lora_parameters

    try:
        model = meta_model(name)
    except (OSError, ValueError) as error:
        raise MisuseError(f"no model config can be read from {name}: {str(error).splitlines()[0]}") from error
    full, added = describe_model(model, 2), lora_parameters(model, lora_rank)
    return {
        "full tuning": dataclasses.replace(full, trainable=full.total),
        "LoRA": dataclasses.replace(full, total=full.total + added, trainable=added),
        "inference": dataclasses.replace(full, trainable=0),
    }


def _plan_for(workload: str, size: ModelSize, hardware: Hardware) -> dict[str, Any]:
    estimates = {
        strategy: memory_estimate.estimate(strategy, size, hardware) for strategy in memory_estimate.STRATEGIES
    }
    strategies = {
        strategy: {"gpu": int(e.gpu), "host": int(e.host), "fits": e.fits(hardware)}
        for strategy, e in estimates.items()
    }
    choice = next((strategy for strategy, found in strategies.items() if found["fits"]), None)
    checkpoint = memory_estimate.checkpoint_size(size, adapters_only=workload == "LoRA") if size.trainable else 0
    return {
        "checkpoint": checkpoint,
        "ways": strategies,
        "choice": choice,
        "launch": choice and _launch_line(choice, hardware),
    }


def _launch_line(strategy: str, hardware: Hardware) -> str:
    nodes = hardware.ranks // hardware.ranks_per_node
    script = "-m trainer_fsdp_fix run train.py ... --bf16 --fsdp_safe"
    if strategy == "fsdp":
        config = bundled_config("fsdp_multi_node" if nodes > 1 else "fsdp_one_node")
        where = f" --num_machines {nodes} --machine_rank RANK --main_process_ip HOST" * (nodes > 1)
        return f"accelerate launch --config_file {config} --num_processes {hardware.ranks}{where} {script}"
    where = f" --nnodes {nodes} --node-rank RANK --master-addr HOST" * (nodes > 1)
    zero = "" if strategy == "ddp" else f" --deepspeed {bundled_config(strategy)}"
    return f"torchrun --nproc-per-node {hardware.ranks_per_node}{where} {script}{zero}"
