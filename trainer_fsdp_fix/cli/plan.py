"""`plan`: prints which training strategies fit a model on some GPUs."""

from typing import Any

import click

from trainer_fsdp_fix.cli.output import MisuseError, echo, json_option, plain_errors, print_json, print_table
from trainer_fsdp_fix.hf.fallback.memory_estimate import GPU_SHARE, Hardware
from trainer_fsdp_fix.messages import readable_size, suggestion
from trainer_fsdp_fix.tools.plan import GPU_GIGABYTES, Workload, WorkloadPlan, plan_workload, sizes_by_workload


@click.command()
@click.argument("model")
@click.option("--gpu", default="A40", show_default=True, help=f"One of {', '.join(GPU_GIGABYTES)}.")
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
    hardware = _parse_hardware(gpu, gpus, nodes, gpu_memory, host_memory)
    with plain_errors():
        sizes = sizes_by_workload(model, lora_rank)
    parameters = sizes[Workload.FULL_TUNING].total
    plans = {workload: plan_workload(workload, size, hardware) for workload, size in sizes.items()}
    if as_json:
        by_workload = {workload: _to_json(workload_plan) for workload, workload_plan in plans.items()}
        print_json({"model": model, "parameters": parameters, "uses": by_workload})
        return
    echo(f"{model}: {parameters:,} parameters in bf16, on {gpus} x {hardware.gpu_names[0]}.")
    echo(f"A way fits if its state leaves {1 - GPU_SHARE:.0%} of each GPU to activations.")
    for workload, workload_plan in plans.items():
        _print_workload(workload, workload_plan)


def _parse_hardware(gpu: str, gpus: int, nodes: int, gpu_gigabytes: float | None, host_gigabytes: float) -> Hardware:
    name = gpu.upper().removeprefix("NVIDIA").strip()
    gpu_gigabytes = gpu_gigabytes or GPU_GIGABYTES.get(name)
    if gpu_gigabytes is None:
        hint = suggestion(name, GPU_GIGABYTES)
        raise MisuseError(f"the memory of {gpu} is not known.{hint} Give it with --gpu-memory.")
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
        strategy: {"gpu": int(needed.gpu), "host": int(needed.host), "fits": strategy in plan.fitting}
        for strategy, needed in plan.estimates.items()
    }
    return {
        "checkpoint": plan.checkpoint_bytes,
        "ways": by_strategy,
        "choice": plan.choice,
        "launch": plan.launch_command,
    }


def _print_workload(workload: Workload, plan: WorkloadPlan) -> None:
    echo()
    if plan.checkpoint_bytes:
        echo(f"For {workload} (checkpoints of {readable_size(plan.checkpoint_bytes)}):")
    else:
        echo(f"For {workload}:")
    rows = []
    for strategy, needed in plan.estimates.items():
        fits = "yes" if strategy in plan.fitting else "no"
        rows.append((strategy, readable_size(int(needed.gpu)), readable_size(int(needed.host)), fits))
    print_table(("way", "each GPU", "each host", "fits"), rows)
    if plan.choice is None:
        echo("Nothing fits: add GPUs.")
    else:
        echo(f"Use {plan.choice}: {plan.launch_command}")
