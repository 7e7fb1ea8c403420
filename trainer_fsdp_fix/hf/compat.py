"""Hides what differs between versions of transformers, and reads the private attributes of it and of accelerate."""

import contextlib
import math
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import transformers
import transformers.integrations.deepspeed
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.state import AcceleratorState
from accelerate.utils import FullyShardedDataParallelPlugin
from packaging.version import Version
from torch import nn
from transformers import PreTrainedModel, Trainer, TrainingArguments

IS_V5 = Version(transformers.__version__).major >= 5


def bare_optimizer(optimizer: Any) -> Any:
    """Return an optimizer without accelerate's wrappers."""
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


class Prepared(NamedTuple):
    """All that an `Accelerator` has been given."""

    models: list[nn.Module]
    optimizers: list[Any]
    schedulers: list[Any]
    loaders: list[Any]
    objects: list[Any]
    save_hooks: list[Callable[..., None]]
    load_hooks: list[Callable[..., None]]


def prepared_by(accelerator: Any) -> Prepared:
    """Return what an accelerator has prepared, and what has been registered with it."""
    return Prepared(
        list(accelerator._models),
        [bare_optimizer(optimizer) for optimizer in accelerator._optimizers],
        list(accelerator._schedulers),
        list(accelerator._dataloaders),
        list(accelerator._custom_objects),
        list(accelerator._save_model_state_pre_hook.values()),
        list(accelerator._load_model_state_pre_hook.values()),
    )


def per_device_batch(trainer: Trainer) -> int:
    """Return the live batch size per device, which `auto_find_batch_size` may have lowered."""
    return int(trainer._train_batch_size)


def autotp_size(deepspeed_config: Mapping[str, Any]) -> int:
    """Return the size of the tensor parallelism that a DeepSpeed config asks for."""
    return max(1, int((deepspeed_config.get("tensor_parallel") or {}).get("autotp_size", 1)))


def parallel_sizes(accelerator: Any) -> tuple[int, int]:
    """Return the sizes of tensor parallelism and of context parallelism, as accelerate's loaders go by them."""
    if plugin := getattr(accelerator.state, "deepspeed_plugin", None):
        return autotp_size(plugin.deepspeed_config), 1
    config = getattr(accelerator, "parallelism_config", None)
    return (config.tp_size, config.cp_size) if config else (1, 1)


def ranks_per_batch(accelerator: Any) -> int:
    """Return how many consecutive ranks accelerate gives the same batch."""
    return math.prod(parallel_sizes(accelerator))


def asks_for_fsdp(args: TrainingArguments) -> bool:
    """Return whether the arguments or the launcher ask for FSDP."""
    return bool(args.fsdp) or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"


def asks_for_deepspeed(args: TrainingArguments) -> bool:
    """Return whether the arguments or the launcher ask for DeepSpeed."""
    return getattr(args, "deepspeed_plugin", None) is not None


def fsdp_plugin_of(args: TrainingArguments) -> Any:
    """Return the FSDP settings, however they were spelt, as accelerate will read them."""
    plugin = FullyShardedDataParallelPlugin(**getattr(args, "fsdp_plugin_args", None) or {})
    if not IS_V5 and isinstance(args.fsdp_config, dict):
        plugin.activation_checkpointing = args.fsdp_config.get(
            "activation_checkpointing", plugin.activation_checkpointing
        )
    if (precision := mixed_precision_of(args)) != "no":
        plugin.set_mixed_precision(precision)
    return plugin


def mixed_precision_of(args: TrainingArguments) -> str:
    """Return `no`, `bf16` or `fp16`, from the arguments or the launcher."""
    return str(getattr(args, "mixed_precision", None) or os.environ.get("ACCELERATE_MIXED_PRECISION", "no"))


def set_mixed_precision(args: TrainingArguments, precision: str) -> None:
    """Set the mixed precision in every place where a version of transformers or accelerate reads it."""
    args.bf16, args.fp16, args.mixed_precision = precision == "bf16", precision == "fp16", precision
    os.environ["ACCELERATE_MIXED_PRECISION"] = precision


def enable_activation_checkpointing(args: TrainingArguments) -> None:
    """Turn on `Trainer`'s own activation checkpointing, under whichever name this version has for it."""
    name = "activation_checkpointing" if hasattr(args, "activation_checkpointing") else "gradient_checkpointing"
    setattr(args, name, True)


def forward_autocasts(module: nn.Module) -> bool:
    """Return whether accelerate has wrapped this module's `forward` in autocast."""
    return "_original_forward" in vars(module)


def finalise_deepspeed_config(trainer: Any) -> None:
    """Fill in the `auto` values that depend on the model. Those of the schedule are left to `train()`."""
    config = trainer.accelerator.state.deepspeed_plugin.hf_ds_config
    schedule = config.config.pop("scheduler", None)
    config.trainer_config_finalize(trainer.args, trainer.model, 0)
    if schedule:
        config.config["scheduler"] = schedule


def load_generation_config(model: Any, name: str, revision: str | None) -> None:
    """Give a model the generation config of a pretrained one, if that has any."""
    with contextlib.suppress(OSError):
        model.generation_config = transformers.GenerationConfig.from_pretrained(name, revision=revision or "main")


def decay_groups(model: nn.Module, trainer: Any = None) -> list[list[str]]:
    """Return the names in the two parameter groups that stock `Trainer` makes."""
    decayed = set(
        trainer.get_decay_parameter_names(model) if trainer else Trainer.get_decay_parameter_names(trainer, model)
    )
    trained = [name for name, param in model.named_parameters() if param.requires_grad]
    return [[name for name in trained if name in decayed], [name for name in trained if name not in decayed]]


def has_accelerator() -> bool:
    """Return whether an `Accelerator` has fixed this process's backend."""
    return "_mixed_precision" in AcceleratorState._shared_state


def is_sharded_on_load(model: object) -> bool:
    """Return whether `from_pretrained` was given a `DistributedConfig`."""
    return bool(getattr(model, "is_distributed_loading_by_transformers", False))


def is_peft_wrapper(model: nn.Module) -> bool:
    """Return whether a model is a `PeftModel`, without importing peft."""
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(model, peft.PeftModel)


def is_pretrained(model: nn.Module) -> bool:
    """Return whether a model is one of transformers or PEFT, and so has `save_pretrained`."""
    return isinstance(model, PreTrainedModel) or is_peft_wrapper(model)


def has_native_adapter(model: nn.Module) -> bool:
    """Return whether `add_adapter` or `load_adapter` was called on a transformers model."""
    return isinstance(model, PreTrainedModel) and bool(getattr(model, "_hf_peft_config_loaded", False))


def set_epoch(loader: Any, epoch: int) -> None:
    """Tell a data loader the epoch, as the training loop does at the start of one."""
    inner_sampler = getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None) if IS_V5 else None
    for target in (loader, inner_sampler):
        if target is not None and hasattr(target, "set_epoch"):
            target.set_epoch(epoch)


def drop_iterator(loader: Any) -> None:
    """Make a `DataLoader` start new workers for its next iterator, even if they are persistent."""
    if hasattr(loader, "load_state_dict") and type(loader).__module__.startswith("torchdata."):
        loader.load_state_dict({})
    else:
        loader._iterator = None


class ResumedStep(int):
    """A global step that leads the training loop to a given epoch, and to a given step in it.

    The loop finds both by dividing the global step by the steps in an epoch, which is wrong if that number has changed.
    It is a plain `int` again by `on_train_begin`.
    """

    epoch: int
    steps: int

    def __new__(cls, step: int, epoch: int = 0, steps: int = 0) -> "ResumedStep":
        self = super().__new__(cls, step)
        self.epoch, self.steps = epoch, steps
        return self

    def __floordiv__(self, steps_per_epoch: int) -> int:
        return self.epoch

    def __mod__(self, steps_per_epoch: int) -> int:
        return self.steps


def set_accumulation(trainer: Any, steps: int) -> None:
    """Set `gradient_accumulation_steps` before the loop starts. accelerate takes its own copy from DeepSpeed's."""
    args = trainer.args
    args.gradient_accumulation_steps = steps
    if trainer.is_deepspeed_enabled:
        plugin = trainer.accelerator.state.deepspeed_plugin
        plugin.gradient_accumulation_steps = steps
        config = plugin.hf_ds_config
        config.config["gradient_accumulation_steps"] = steps
        if "train_batch_size" in config.config:
            config.config["train_batch_size"] = args.per_device_train_batch_size * steps * args.world_size
        # A config that spells out the global batch did not agree with the arguments until now.
        config.mismatches = [text for text in config.mismatches if not text.startswith("- ds train_batch_size=")]


class IgnoredKeys(NamedTuple):
    """What a model's class tells `from_pretrained` and `save_pretrained` to pass over."""

    unexpected_patterns: tuple[str, ...]
    missing_patterns: tuple[str, ...]
    unsaved_names: tuple[str, ...]


def ignored_keys(model: PreTrainedModel) -> IgnoredKeys:
    """Return the tensors that a model's files may have in excess, may lack, and never hold."""
    return IgnoredKeys(
        tuple(model._keys_to_ignore_on_load_unexpected or ()),
        tuple(model._keys_to_ignore_on_load_missing or ()),
        tuple(model._keys_to_ignore_on_save or ()),
    )


def init_weights(model: PreTrainedModel, module: nn.Module) -> None:
    """Give the tensors of one of `model`'s modules the values that they have in a new model."""
    model._init_weights(module)


def layers_to_shard(model: PreTrainedModel) -> list[nn.Module]:
    """Return the modules that a model's class names as its layers, outer ones first."""
    names = set(model._no_split_modules or ())
    return [module for module in model.modules() if type(module).__name__ in names]


def renamings_in_v4(model: Any) -> dict[str, str]:
    """Return how transformers 4 renames a model's stored tensors: a replacement for each regular expression."""
    return dict(model._checkpoint_conversion_mapping)


def renames_on_save_in_v4(model: PreTrainedModel) -> bool:
    """Return whether transformers 4 undoes those renamings when it saves, as it does for vision-language models."""
    families = transformers.modeling_utils.VLMS  # type: ignore[attr-defined]
    return any(family in base.__name__.lower() for base in type(model).__mro__[:-1] for family in families)


def without_legacy_spelling_in_v4(model: Any, name: str) -> str:
    """Return a stored name as transformers 4 spells it today: `LayerNorm.weight` for `LayerNorm.gamma`."""
    return model._fix_state_dict_key_on_load(name)[0]


def tied_weight_patterns_in_v4(model: PreTrainedModel) -> list[str]:
    """Return regular expressions for the weights that transformers 4 ties to others when it loads."""
    return transformers.modeling_utils._get_tied_weight_keys(model)
