"""What differs between versions of transformers, and the private parts of it, accelerate and torch that `hf` needs."""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import transformers
import transformers.trainer as stock
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.state import AcceleratorState
from accelerate.utils import FullyShardedDataParallelPlugin
from packaging.version import Version
from torch import nn
from transformers import PreTrainedModel, Trainer, TrainingArguments

IS_V5 = Version(transformers.__version__).major >= 5

Tensors = dict[str, torch.Tensor]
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


def names_left_out(model: PreTrainedModel, ties: list[tuple[str, ...]]) -> set[str]:
    """What `save_pretrained` does not write, because `from_pretrained` ties or rebuilds it."""
    if IS_V5:
        tied = set(getattr(model, "all_tied_weights_keys", None) or ())
    else:
        patterns = transformers.modeling_utils._get_tied_weight_keys(model)
        retied = getattr(model.config.get_text_config(decoder=True), "tie_word_embeddings", True)
        tied = {name for names in ties for name in names if retied and any(re.search(p, name) for p in patterns)}
    left_out = set(model._keys_to_ignore_on_save or ())
    for names in ties:
        left_out.update([name for name in sorted(names) if name in tied][: len(names) - 1])
    return left_out


def to_hub_layout(model: PreTrainedModel, tensors: Tensors) -> Tensors:
    """Undo the renaming and fusing that `from_pretrained` does."""
    if IS_V5:
        from transformers.core_model_loading import revert_weight_conversion

        return dict(revert_weight_conversion(model, tensors))
    families = transformers.modeling_utils.VLMS  # type: ignore[attr-defined]
    if not any(family in kind.__name__.lower() for kind in type(model).__mro__[:-1] for family in families):
        return tensors
    renamings = [
        (live, re.sub(r"\(.*\)", "", hub.lstrip("^"))) for hub, live in model._checkpoint_conversion_mapping.items()
    ]

    def rename(name: str) -> str:
        return next((re.sub(live, hub, name) for live, hub in renamings if re.search(live, name)), name)

    return {rename(name): tensor for name, tensor in tensors.items()}


def writing_here(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """transformers 5 writes on global rank 0 only, even with `save_on_each_node`."""
    return replaced(model, "should_save_on_this_rank", lambda is_main_process: is_main_process)


def set_epoch(loader: Any, epoch: int) -> None:
    """As the training loop does at the start of an epoch."""
    inner_sampler = getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None) if IS_V5 else None
    for target in (loader, inner_sampler):
        if hasattr(target, "set_epoch"):
            target.set_epoch(epoch)


@contextlib.contextmanager
def training_seams(trainer: Trainer, *, resumes: bool) -> Iterator[None]:
    """For the length of `train()`, switch off the parts of the stock loop that no method leads to.

    One is the last clean-up, which deletes checkpoints in place and on one rank. The other is the warning about a
    changed per-device batch size, which on another number of ranks is the way to keep the global one. If we
    are the ones who resume, DeepSpeed's own load goes too.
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

    load = (lambda *_, **__: None) if resumes else stock.deepspeed_load_checkpoint
    with (
        replaced(owner, lister, list_checkpoints),
        replaced(owner, "compare_trainer_and_checkpoint_args", compare),
        replaced(stock, "deepspeed_load_checkpoint", load),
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
