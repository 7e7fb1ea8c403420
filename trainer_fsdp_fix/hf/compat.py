"""What differs between versions of transformers, and the private parts of it, accelerate and torch that `hf` needs."""

import contextlib
import copy
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch.distributed as dist
import transformers
import transformers.integrations.deepspeed
import transformers.trainer as stock
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.state import AcceleratorState
from accelerate.utils import FullyShardedDataParallelPlugin
from packaging.version import Version
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from transformers import PreTrainedModel, Trainer, TrainingArguments

IS_V5 = Version(transformers.__version__).major >= 5

_ABSENT = object()


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Give an object or a module another attribute for the length of a block."""
    attributes = vars(owner)
    before = attributes.get(name, _ABSENT)
    attributes[name] = value
    try:
        yield
    finally:
        if before is _ABSENT:
            attributes.pop(name, None)
        else:
            attributes[name] = before


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def bare_optimizer(optimizer: Any) -> Any:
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
    """Not always what the arguments say: `auto_find_batch_size` lowers it."""
    return int(trainer._train_batch_size)


def asks_for_fsdp(args: TrainingArguments) -> bool:
    return bool(args.fsdp) or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"


def asks_for_deepspeed(args: TrainingArguments) -> bool:
    return getattr(args, "deepspeed_plugin", None) is not None


def fsdp_plugin_of(args: TrainingArguments) -> Any:
    """The FSDP settings, however they were spelt, as accelerate will read them."""
    plugin = FullyShardedDataParallelPlugin(**getattr(args, "fsdp_plugin_args", None) or {})
    if not IS_V5 and isinstance(args.fsdp_config, dict):
        plugin.activation_checkpointing = args.fsdp_config.get(
            "activation_checkpointing", plugin.activation_checkpointing
        )
    if (precision := mixed_precision_of(args)) != "no":
        plugin.set_mixed_precision(precision)
    return plugin


def mixed_precision_of(args: TrainingArguments) -> str:
    return str(getattr(args, "mixed_precision", None) or os.environ.get("ACCELERATE_MIXED_PRECISION", "no"))


def set_mixed_precision(args: TrainingArguments, precision: str) -> None:
    args.bf16, args.fp16, args.mixed_precision = precision == "bf16", precision == "fp16", precision
    os.environ["ACCELERATE_MIXED_PRECISION"] = precision


def enable_activation_checkpointing(args: TrainingArguments) -> None:
    setattr(
        args,
        "activation_checkpointing" if hasattr(args, "activation_checkpointing") else "gradient_checkpointing",
        True,
    )


@contextlib.contextmanager
def forgetting(accelerator: Any) -> Iterator[None]:
    """What is prepared inside the block leaves no trace on the accelerator."""
    with contextlib.ExitStack() as masks:
        for name in ("_models", "_optimizers"):
            masks.enter_context(replaced(accelerator, name, []))
        masks.enter_context(replaced(accelerator, "deepspeed_engine_wrapped", None))
        if plugin := getattr(accelerator.state, "fsdp_plugin", None):
            masks.enter_context(replaced(accelerator.state, "fsdp_plugin", copy.copy(plugin)))
        yield


@contextlib.contextmanager
def unprepared_afterwards(trainer: Trainer) -> Iterator[None]:
    """An evaluation marks the model as prepared, and a later `train()` would then never wrap it in DDP."""
    marks, attributes = ("forward", "_original_forward", "_is_accelerate_prepared"), vars(trainer.model)
    before = {name: attributes[name] for name in marks if name in attributes}
    try:
        with forgetting(trainer.accelerator), replaced(trainer, "model_wrapped", trainer.model_wrapped):
            yield
    finally:
        for name in marks:
            attributes.pop(name, None)
        attributes.update(before)


def forward_autocasts(module: nn.Module) -> bool:
    """Whether accelerate has wrapped this module's `forward` in autocast."""
    return "_original_forward" in vars(module)


def counting_as_prepared(accelerator: Any, model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """`evaluation_loop` prepares the model if the accelerator knows none."""
    return replaced(accelerator, "_models", [model])


def finalise_deepspeed_config(trainer: Any) -> None:
    """Fill in the `auto` values that depend on the model. Those of the schedule are left to `train()`."""
    config = trainer.accelerator.state.deepspeed_plugin.hf_ds_config
    schedule = config.config.pop("scheduler", None)
    config.trainer_config_finalize(trainer.args, trainer.model, 0)
    config.config.update({"scheduler": schedule} if schedule else {})


def without_zero_init() -> contextlib.AbstractContextManager[None]:
    """Under ZeRO-3, transformers would partition a model that is built only to be looked at."""
    return replaced(transformers.integrations.deepspeed, "_hf_deepspeed_config_weak_ref", None)


def load_generation_config(model: Any, name: str, revision: str | None) -> None:
    with contextlib.suppress(OSError):
        model.generation_config = transformers.GenerationConfig.from_pretrained(name, revision=revision or "main")


def decay_groups(model: nn.Module, trainer: Any = None) -> list[list[str]]:
    """The names in the two parameter groups that stock `Trainer` makes."""
    decayed = set(
        trainer.get_decay_parameter_names(model) if trainer else Trainer.get_decay_parameter_names(trainer, model)
    )
    trained = [name for name, param in model.named_parameters() if param.requires_grad]
    return [[name for name in trained if name in decayed], [name for name in trained if name not in decayed]]


def uploads_nothing(callback: Any) -> bool:
    """The `on_save` of these integrations reads the folder only to upload it. In doubt, assume that it does."""
    return {
        "WandbCallback": getattr(callback, "_log_model", "checkpoint") != "checkpoint",
        "MLflowCallback": not getattr(callback, "_log_artifacts", True),
    }.get(type(callback).__name__, False) and type(callback).__module__.startswith("transformers.")


def has_accelerator() -> bool:
    """Whether an `Accelerator` has fixed this process's backend."""
    return "_mixed_precision" in AcceleratorState._shared_state


def is_sharded_on_load(model: object) -> bool:
    """Whether `from_pretrained` was given a `DistributedConfig`."""
    return bool(getattr(model, "is_distributed_loading_by_transformers", False))


def is_peft_wrapper(model: nn.Module) -> bool:
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(model, peft.PeftModel)


def is_pretrained(model: nn.Module) -> bool:
    return isinstance(model, PreTrainedModel) or is_peft_wrapper(model)


def has_native_adapter(model: nn.Module) -> bool:
    """Whether `add_adapter` or `load_adapter` was called on a transformers model."""
    return isinstance(model, PreTrainedModel) and bool(getattr(model, "_hf_peft_config_loaded", False))


def writing_here(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """transformers 5 writes on global rank 0 only, even with `save_on_each_node`."""
    return replaced(model, "should_save_on_this_rank", lambda is_main_process: is_main_process)


def without_progress_bars() -> contextlib.AbstractContextManager[None]:
    """`disable_progress_bar` would also change the Hub's setting, and could not put it back."""
    return replaced(transformers.utils.logging, "_tqdm_active", False)


def set_epoch(loader: Any, epoch: int) -> None:
    """As the training loop does at the start of an epoch."""
    inner_sampler = getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None) if IS_V5 else None
    for target in (loader, inner_sampler):
        if target is not None and hasattr(target, "set_epoch"):
            target.set_epoch(epoch)


@contextlib.contextmanager
def training_seams(trainer: Trainer, *, resumes: bool) -> Iterator[None]:
    """For the length of `train()`, switch off the parts of the stock loop that no method leads to.

    One is the last clean-up, which deletes checkpoints in place and on one rank. The other is the warning about a
    changed per-device batch size, which on another number of ranks is the way to keep the global one. If we
    are the ones who resume, DeepSpeed's own load goes too. And a loop that starts again must not take FSDP1's
    wrappers off, which would leave flat shards where the weights were.
    """
    owner: Any = stock if IS_V5 else trainer
    lister = "sort_checkpoints" if IS_V5 else "_sorted_checkpoints"
    stock_list, stock_compare = getattr(owner, lister), owner.compare_trainer_and_checkpoint_args

    def list_checkpoints(*args: Any, **kwargs: Any) -> Any:
        cleaning_up = trainer.args.save_total_limit == 1 and trainer.state.best_model_checkpoint is not None
        return [] if cleaning_up else stock_list(*args, **kwargs)

    def compare(args: Any, state: Any) -> None:
        if args is trainer.args:
            state.train_batch_size = args.train_batch_size
        stock_compare(args, state)
        if args is trainer.args:
            state.train_batch_size = per_device_batch(trainer)

    def unwrap_model(model: nn.Module, recursive: bool = False) -> nn.Module:
        is_fsdp1 = isinstance(model, FullyShardedDataParallel)
        return model if recursive and is_fsdp1 else transformers.modeling_utils.unwrap_model(model, recursive)

    load = (lambda *_, **__: None) if resumes else stock.deepspeed_load_checkpoint
    with (
        replaced(owner, lister, list_checkpoints),
        replaced(owner, "compare_trainer_and_checkpoint_args", compare),
        replaced(stock, "deepspeed_load_checkpoint", load),
        replaced(stock, "unwrap_model", unwrap_model),
    ):
        yield


def after_each_call(owner: object, name: str, then: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """For the length of a block, run `then` whenever a method of `owner` has returned."""
    method = getattr(owner, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        then()
        return result

    return replaced(owner, name, call)
