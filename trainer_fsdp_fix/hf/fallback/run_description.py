"""Reads from a trainer's arguments and model what the fallback's policy needs to know."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import accelerate
import torch
import transformers
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, ShardingStrategy
from transformers import TrainerCallback, TrainingArguments

from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.fallback.memory_estimate import FP32_BYTES, Hardware, Setup
from trainer_fsdp_fix.hf.fallback.model_size import describe_model, expert_lists
from trainer_fsdp_fix.hf.fallback.policy import Conflict, Run
from trainer_fsdp_fix.hf.patches.declaration import Versions

# The values of `optim` that update each element by itself, and so work on ZeRO's flat partitions as on whole tensors.
_ELEMENT_WISE_OPTIMIZERS = ("adamw", "ademamix", "sgd", "adagrad", "lion", "paged_", "rmsprop")
_ELEMENT_WISE_CLASSES = ("Adam", "AdamW", "SGD", "Adagrad", "RMSprop", "AdamW8bit", "AdamW4bit")
_NO_SYNC_IGNORES_FSDP2 = Versions("accelerate", before="1.11")
# DeepSpeed drops empty parameter groups. A scheduler that was made before that then fails, if torch counts its groups.
_SCHEDULER_COMES_FIRST = Versions("transformers", before="5.2")
_SCHEDULER_COUNTS_GROUPS = Versions("torch", since="2.10.dev0")
# Under non-reentrant activation checkpointing, 0.16 partitions them while torch still needs them, and 0.20 does not.
_RELEASES_FROZEN_WEIGHTS_EARLY = Versions("deepspeed", before="0.20")


class Construction(NamedTuple):
    """How a trainer is being constructed, apart from its model and its `TrainingArguments`."""

    trainer_class: type
    keywords: Mapping[str, Any]


def describe_run(
    model: nn.Module | None, args: TrainingArguments, plugin: Any, given: Construction, hardware: Hardware
) -> Run:
    """Describe a run before its model is wrapped.

    Args:
        model: The model, or `None` if `model_init` is yet to build it.
        args: The run's arguments.
        plugin: accelerate's FSDP settings, or `None` if the run does not ask for FSDP.
        given: The trainer's class, and the other arguments of its constructor.
        hardware: The machines of the job.
    """
    return Run(
        size=None if model is None else describe_model(model),
        setup=_setup(model, args, plugin, hardware),
        asks_for_fsdp=plugin is not None,
        obstacle=_obstacle(model, args),
        conflicts=(
            *_argument_conflicts(model, args, plugin, given.keywords),
            *_model_conflicts(model, plugin),
            *_version_conflicts(model, args, plugin, hardware),
            *_tool_conflicts(given.trainer_class, plugin),
        ),
    )


def deepspeed_precision(model: nn.Module | None, args: TrainingArguments) -> str:
    """Return the `mixed_precision` setting to give DeepSpeed.

    DeepSpeed has no pure bf16, so a model that was loaded in bf16 trains in mixed precision, with fp32 master weights.
    """
    asked = compat.mixed_precision_of(args)
    is_bf16 = model is not None and any(param.dtype == torch.bfloat16 for param in model.parameters())
    return "bf16" if asked == "no" and is_bf16 else asked


def optimizer_name(args: TrainingArguments) -> str:
    """Return `args.optim` as text."""
    return str(getattr(args.optim, "value", args.optim))


def _setup(model: nn.Module | None, args: Any, plugin: Any, hardware: Hardware) -> Setup:
    master_bytes = FP32_BYTES
    if model is not None and compat.mixed_precision_of(args) == "no":  # With mixed precision, accelerate upcasts them.
        master_bytes = min((one.element_size() for one in model.parameters() if one.requires_grad), default=FP32_BYTES)
    accumulation = args.accelerator_config.gradient_accumulation_kwargs or {}
    never_defers = plugin and plugin.fsdp_version == 2 and accelerate.__version__ in _NO_SYNC_IGNORES_FSDP2
    return Setup(
        compute_bytes=FP32_BYTES if deepspeed_precision(model, args) == "no" else 2,
        master_bytes=master_bytes,
        low_bit_optimizer=optimizer_name(args).endswith(("8bit", "4bit")),
        accumulates=max(args.gradient_accumulation_steps, accumulation.get("num_steps", 1)) > 1,
        sync_each_batch=bool(never_defers or accumulation.get("sync_each_batch")),
        **_fsdp_settings(plugin, args, hardware) if plugin else {},
    )


def _fsdp_settings(plugin: Any, args: TrainingArguments, hardware: Hardware) -> dict[str, Any]:
    if plugin.fsdp_version == 2:
        shards = max(1, hardware.ranks // _parallel_size(args, "dp_replicate_size"))
        reshards, offloads = bool(plugin.reshard_after_forward), isinstance(plugin.cpu_offload, CPUOffloadPolicy)
    else:
        strategy = plugin.sharding_strategy or plugin.reshard_after_forward
        shards = hardware.ranks_per_node if "HYBRID" in strategy.name else hardware.ranks
        if strategy is ShardingStrategy.NO_SHARD:
            shards = 1
        reshards = strategy in (ShardingStrategy.FULL_SHARD, ShardingStrategy.HYBRID_SHARD, ShardingStrategy.NO_SHARD)
        offloads = bool(plugin.cpu_offload and plugin.cpu_offload.offload_params)
    return {"fsdp_shards": shards, "fsdp_reshards": reshards, "fsdp_offloads": offloads}


def _parallel_size(args: TrainingArguments, setting: str) -> int:
    """Return one of the sizes of `ParallelismConfig`, from the arguments or the launcher."""
    size = getattr(getattr(args, "parallelism_config", None), setting, None)
    return int(size or os.environ.get(f"PARALLELISM_CONFIG_{setting.upper()}", 1))


def _obstacle(model: nn.Module | None, args: TrainingArguments) -> str | None:
    if model is not None and (backend_of(model).sharded or any(param.is_meta for param in model.parameters())):
        return "the model is sharded already, or on the meta device"
    splits_sequences = _parallel_size(args, "cp_size") > 1 or _parallel_size(args, "sp_size") > 1
    if splits_sequences or compat.mixed_precision_of(args) == "fp8":
        return "context parallelism and fp8 do not carry over to DeepSpeed"
    if _parallel_size(args, "tp_size") > 1:
        return "tensor parallelism does not carry over to DeepSpeed"
    if compat.has_accelerator():
        return "the script has made an Accelerator already"
    return None


def _argument_conflicts(
    model: nn.Module | None, args: TrainingArguments, plugin: Any, given: Mapping[str, Any]
) -> Iterator[Conflict]:
    if _parallel_size(args, "dp_replicate_size") > 1 and plugin:
        yield Conflict("ZeRO would shard over all ranks, whatever dp_replicate_size says", is_fatal=True)
    if args.auto_find_batch_size:
        yield Conflict("ZeRO-3 does not support auto_find_batch_size", stage=3, is_fatal=True)
    if (given.get("optimizers") or (None,))[0] is not None:
        yield Conflict("under DeepSpeed, Trainer would discard the optimizer in `optimizers`", is_fatal=True)
    name = optimizer_name(args)
    if optimizer_class := (given.get("optimizer_cls_and_kwargs") or (None,))[0]:
        name = getattr(optimizer_class, "__name__", str(optimizer_class))
    if not name.startswith(_ELEMENT_WISE_OPTIMIZERS) and name not in _ELEMENT_WISE_CLASSES:
        yield Conflict(f"the optimizer {name} may work differently on ZeRO's flat copy of the weights")
    precision = deepspeed_precision(model, args)
    for half in ("bf16", "fp16"):
        if getattr(args, f"{half}_full_eval") and precision != half:
            yield Conflict(f"under DeepSpeed, {half}_full_eval would set the precision of training too")
    for callback in given.get("callbacks") or ():
        kind = callback if isinstance(callback, type) else type(callback)
        if getattr(kind, "on_pre_optimizer_step", None) not in (None, TrainerCallback.on_pre_optimizer_step):
            yield Conflict(f"DeepSpeed would take its step before {kind.__name__}.on_pre_optimizer_step is called")
    if plugin and plugin.ignored_modules:
        yield Conflict("ZeRO-3 would shard FSDP's ignored_modules too", stage=3)


def _model_conflicts(model: nn.Module | None, plugin: Any) -> Iterator[Conflict]:
    if model is None:
        return
    can_recompute = getattr(model, "supports_gradient_checkpointing", hasattr(model, "gradient_checkpointing_enable"))
    if plugin and plugin.activation_checkpointing and not can_recompute:
        yield Conflict(f"{type(model).__name__} has activation checkpointing only through FSDP", is_fatal=True)
    if any(getattr(module, "is_quantized", False) for module in model.modules()):
        yield Conflict("DeepSpeed may cast or partition the quantized weights")
    if expert_lists(model):
        yield Conflict("ZeRO-3 can hang when ranks route their tokens to different experts", stage=3)


def _version_conflicts(
    model: nn.Module | None, args: TrainingArguments, plugin: Any, hardware: Hardware
) -> Iterator[Conflict]:
    if model is None:
        return
    is_strict = transformers.__version__ in _SCHEDULER_COMES_FIRST and torch.__version__ in _SCHEDULER_COUNTS_GROUPS
    if is_strict and not all(compat.decay_groups(model)):
        reason = "under DeepSpeed, transformers before 5.2 fails on an empty parameter group, such as LoRA leaves"
        yield Conflict(reason, is_fatal=True)
    is_old = hardware.deepspeed_version and hardware.deepspeed_version in _RELEASES_FROZEN_WEIGHTS_EARLY
    recomputes = plugin and (plugin.activation_checkpointing or args.gradient_checkpointing)
    if is_old and recomputes and not all(param.requires_grad for param in model.parameters()):
        reason = f"ZeRO-3 in DeepSpeed {hardware.deepspeed_version} may fail to recompute layers with frozen weights"
        yield Conflict(reason, stage=3, is_fatal=True)


def _tool_conflicts(trainer_class: type, plugin: Any) -> Iterator[Conflict]:
    packages = {kind.__module__.partition(".")[0] for kind in trainer_class.__mro__}
    if plugin and "axolotl" in packages:
        yield Conflict("Axolotl needs FSDP's settings again when it saves the final model", is_fatal=True)
