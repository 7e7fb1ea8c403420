"""`plan`: prints which training strategies fit a model on some GPUs."""

import math
from typing import Any

import click

from trainer_fsdp_fix.cli.output import MisuseError, echo, json_option, plain_errors, print_json, print_table
from trainer_fsdp_fix.cli.places import refuse_url
from trainer_fsdp_fix.hf.fallback.activations import Batch
from trainer_fsdp_fix.hf.fallback.memory_estimate import GPU_SHARE, Fit, Hardware
from trainer_fsdp_fix.messages import readable_size, suggestion
from trainer_fsdp_fix.tools.plan import (
    GPU_GIGABYTES,
    USUAL_SEQUENCE_LENGTH,
    Recipe,
    Workload,
    WorkloadPlan,
    advice,
    launch_command,
    measure,
    plan_workload,
)

# Far beyond any real job, and small enough that products of several stay within a float.
_COUNT = click.IntRange(1, 10**9)


@click.command()
@click.argument("model")
@click.option("--gpu", default="A40", show_default=True, help=f"One of {', '.join(GPU_GIGABYTES)}.")
@click.option("--gpus", type=_COUNT, default=4, show_default=True, help="In all nodes together.")
@click.option("--nodes", type=_COUNT, default=1, show_default=True)
@click.option("--gpu-memory", type=click.FloatRange(0, min_open=True), help="GB, for a GPU that is not listed.")
@click.option("--host-memory", type=click.FloatRange(0), default=256, show_default=True, help="GB in each node.")
@click.option("--lora-rank", type=_COUNT, default=16, show_default=True, help="On every linear layer.")
@click.option(
    "--seq-length", type=_COUNT, help=f"Tokens in a sample. [default: {USUAL_SEQUENCE_LENGTH}, or the model's limit]"
)
@click.option("--batch-size", type=_COUNT, default=1, show_default=True, help="Samples on each GPU at a time.")
@click.option("--accumulation", type=_COUNT, default=1, show_default=True, help="Micro-batches in a step.")
@click.option(
    "--activation-checkpointing/--no-activation-checkpointing", default=None, help="By default, where it is needed."
)
@click.option(
    "--sync-each-batch/--no-sync-each-batch",
    default=None,
    help="FSDP reduces each micro-batch's gradients. By default, where it is needed.",
)
@click.option("--pure-bf16", is_flag=True, help="Keep weights, gradients and moments in bf16, with no fp32 copy.")
@click.option("--optimizer-8bit", is_flag=True, help="AdamW with 8-bit moments.")
@json_option
def plan(
    model: str,
    gpu: str,
    gpus: int,
    nodes: int,
    gpu_memory: float | None,
    host_memory: float,
    lora_rank: int,
    seq_length: int | None,
    batch_size: int,
    as_json: bool,
    **settings: Any,
) -> None:
    """Estimate memory and checkpoint size for MODEL, a Hub name or a folder. Only its config is read."""
    refuse_url(model, "plan takes a Hub name or a folder with a config.json, and no URL.")
    hardware = _parse_hardware(gpu, gpus, nodes, gpu_memory, host_memory)
    from trainer_fsdp_fix.tools.model_config import described_model

    with plain_errors():
        measured = measure(described_model(model), lora_rank)
    batch = Batch(batch_size, seq_length or measured.usual_sequence_length)
    plans = [plan_workload(measured, workload, Recipe(batch, **settings), hardware) for workload in Workload]
    parameters = measured.sizes[Workload.FULL_TUNING].total
    if as_json:
        uses = {one.workload.value: _to_json(one) for one in plans}
        print_json({"model": model, "parameters": parameters, "seq_length": batch.sequence_length, "uses": uses})
        return
    echo(f"{model}: {parameters:,} parameters in bf16, on {gpus} x {hardware.gpu_names[0]}.")
    echo(
        f"Each GPU takes {batch.size} x {batch.sequence_length:,} tokens at a time. Its peak counts their activations."
    )
    echo(f"A strategy fits if the peak is within {GPU_SHARE:.0%} of a GPU's memory. From there to 100% it is tight.")
    for one in plans:
        _print_workload(one)


def _parse_hardware(gpu: str, gpus: int, nodes: int, gpu_gigabytes: float | None, host_gigabytes: float) -> Hardware:
    name = gpu.upper().removeprefix("NVIDIA").strip()
    gpu_gigabytes = gpu_gigabytes or GPU_GIGABYTES.get(name)
    if gpu_gigabytes is None:
        hint = suggestion(name, GPU_GIGABYTES)
        raise MisuseError(f"the memory of {gpu} is not known.{hint} Give it with --gpu-memory.")
    if not math.isfinite(gpu_gigabytes * 1e9 + host_gigabytes * 1e9):
        raise MisuseError("--gpu-memory and --host-memory must be finite numbers of GB.")
    if gpus % nodes:
        raise MisuseError(f"{gpus} GPUs do not divide among {nodes} nodes. --gpus counts all of them.")
    return Hardware(
        gpu_names=(name,),
        gpu_memory=int(gpu_gigabytes * 1e9),
        host_memory=int(host_gigabytes * 1e9),
        ranks=gpus,
        ranks_per_node=gpus // nodes,
    )


def _to_json(plan: WorkloadPlan) -> dict[str, Any]:
    by_strategy = {
        strategy.value: {
            "gpu": int(memory.state.gpu),
            "activations": int(memory.activations),
            "peak": int(memory.peak),
            "host": int(memory.state.host),
            "fits": plan.fit(strategy) is not Fit.NO,
            "verdict": plan.fit(strategy).name.lower(),
        }
        for strategy, memory in plan.memory.items()
    }
    return {
        "checkpoint": plan.checkpoint_bytes,
        "activation_checkpointing": plan.recipe.activation_checkpointing,
        "sync_each_batch": plan.recipe.sync_each_batch,
        "ways": by_strategy,
        "choice": plan.choice and plan.choice.value,
        "launch": plan.choice and launch_command(plan.choice, plan.hardware, plan.recipe),
        "notes": advice(plan),
    }


def _print_workload(plan: WorkloadPlan) -> None:
    details = []
    if plan.recipe.activation_checkpointing:
        details.append("with activation checkpointing")
    if plan.recipe.sync_each_batch:
        details.append("with sync_each_batch")
    if plan.checkpoint_bytes:
        details.append(f"checkpoints of {readable_size(plan.checkpoint_bytes)}")
    echo()
    echo(f"For {plan.workload.value} ({', '.join(details)}):" if details else f"For {plan.workload.value}:")
    rows = []
    for strategy, memory in plan.memory.items():
        sizes = map(readable_size, (memory.state.gpu, memory.peak, memory.state.host))
        rows.append((strategy.value, *sizes, plan.fit(strategy).name.lower()))
    print_table(("strategy", "GPU state", "GPU peak", "each host", "fits"), rows)
    if plan.choice is None:
        echo("Nothing fits: add GPUs.")
    else:
        echo(f"Use {plan.choice.value}: {launch_command(plan.choice, plan.hardware, plan.recipe)}")
    for note in advice(plan):
        echo(note)
