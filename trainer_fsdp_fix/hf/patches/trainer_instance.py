"""Patches to one `Trainer` and its optimizer. Their classes, and so other trainers, are left alone."""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle
from transformers import Trainer, TrainerCallback

from trainer_fsdp_fix.backends.modules import is_engine
from trainer_fsdp_fix.hf.patches import accelerator
from trainer_fsdp_fix.hf.patches.declaration import Lifetime, Patch, SideEffect
from trainer_fsdp_fix.hf.patches.scoped import followed_by

MODEL = Patch(
    "transformers:Trainer.model",
    reason="The model without its wrappers while `_save` writes it or `Seq2SeqTrainer` generates, which would "
    "otherwise gather all of it. A sharded copy during an evaluation before `train()`.",
    per_instance=True,
    lifetime=Lifetime.BLOCK,
)
DEEPSPEED = Patch(
    "transformers:Trainer.deepspeed",
    reason="The sharded copy during an evaluation before `train()`, so that `Trainer` starts no engine of its own.",
    per_instance=True,
    lifetime=Lifetime.BLOCK,
)
EVALUATE = Patch(
    "transformers:Trainer.evaluate",
    reason="Gives all ranks rank 0's metrics, and what its callbacks decided from them, at a scheduled evaluation.",
    lifetime=Lifetime.BLOCK,
)
GATHER_FUNCTION = Patch(
    "transformers:Trainer.gather_function",
    reason="`gather_for_metrics` where `Seq2SeqTrainer` has chosen `gather`, which keeps the rows that pad the last "
    "batch. `evaluation_loop` ends by making the same change.",
    per_instance=True,
    lifetime=Lifetime.OBJECT,
)
ON_SAVE = Patch(
    "transformers.trainer_callback:CallbackHandler.on_save",
    reason="After each callback, records new checksums for the files of the checkpoint that it has rewritten.",
    lifetime=Lifetime.BLOCK,
)
PRE_OPTIMIZER_STEP = Patch(
    "transformers.trainer_callback:CallbackHandler.on_pre_optimizer_step",
    reason="After all callbacks, waits for the late part of a snapshot. With `save_on_error`, also notes that the "
    "weights are about to change.",
    lifetime=Lifetime.TRAINING,
)
ENGINE_STEP = Patch(
    "deepspeed:DeepSpeedEngine.step",
    reason="Does the same under DeepSpeed, which accelerate steps inside `backward`.",
    per_instance=True,
    lifetime=Lifetime.TRAINING,
)
EVAL_ON_START = Patch(
    "transformers:TrainingArguments.eval_on_start",
    reason="True until the first evaluation, after a resume from a checkpoint that was saved ahead of one.",
    per_instance=True,
    lifetime=Lifetime.BLOCK,
)
ADD_PARAM_GROUP = Patch(
    "torch.optim:Optimizer.add_param_group",
    reason="After a resume has restored a group that was added in mid-run, ignores a callback that adds it again.",
    lifetime=Lifetime.OBJECT,
)
CALL_MODEL_INIT = Patch(
    "transformers:Trainer.call_model_init",
    reason="During construction, looks at the model from `model_init` before `Trainer` refuses it as sharded.",
    lifetime=Lifetime.BLOCK,
)
GRADIENT_HOOK = SideEffect(
    "A gradient hook on tensor-parallel parameters that FSDP does not manage, such as LoRA's",
    reason="Averages their gradients over the data-parallel groups, which would otherwise each train their own.",
    lifetime=Lifetime.OBJECT,
)
WHOLE_MODULES = SideEffect(
    "The class and attributes of each module of a sharded model",
    reason="Those of a whole copy on the CPU, while the script's own `_save` or loader runs.",
    lifetime=Lifetime.BLOCK,
)
STATE_DICT_HOOK = SideEffect(
    "A state dict hook on an FSDP2 model, a thread and an `atexit` hook",
    reason="After `train()`, let `_save` on one rank fetch the other ranks' shards of a `state_dict()`.",
    lifetime=Lifetime.OBJECT,
)


def after_state_dict(model: nn.Module, note: Callable[[nn.Module, dict[str, Any]], None]) -> RemovableHandle:
    """Call the method `note` with each state dict that the model returns, for as long as its object lives."""
    method = weakref.WeakMethod(note)

    def hook(module: nn.Module, state_dict: dict[str, Any], *_: Any) -> None:
        if alive := method():
            alive(module, state_dict)

    return model.register_state_dict_post_hook(hook)


def showing_model(trainer: Trainer, model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Make `model` the trainer's model for a block."""
    return MODEL.replaced(model, on=trainer)


@contextlib.contextmanager
def showing_unwrapped_model(trainer: Trainer, model: nn.Module) -> Iterator[None]:
    """Make `model` the trainer's model for a block, also in place of the wrapped one."""
    with showing_model(trainer, model), accelerator.MODEL_WRAPPED.replaced(model, on=trainer):
        yield


@contextlib.contextmanager
def showing_prepared_model(trainer: Trainer, model: nn.Module, wrapped: nn.Module) -> Iterator[None]:
    """For a block, make the trainer look as if it had prepared `model` itself and got `wrapped`."""
    with (
        showing_model(trainer, model),
        accelerator.MODEL_WRAPPED.replaced(wrapped, on=trainer),
        DEEPSPEED.replaced(wrapped, on=trainer),
        accelerator.counting_as_prepared(trainer.accelerator, wrapped),
    ):
        yield


def after_model_init(trainer: Trainer, look_at: Callable[[nn.Module], None]) -> contextlib.AbstractContextManager[None]:
    """For a block, call `look_at` with each model that `model_init` returns."""
    upstream_call = CALL_MODEL_INIT.get(on=trainer)

    def call_model_init(*args: Any, **kwargs: Any) -> Any:
        model = upstream_call(*args, **kwargs)
        look_at(model)
        return model

    return CALL_MODEL_INIT.replaced(call_model_init, on=trainer)


def evaluating_with(trainer: Trainer, evaluate: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Send the calls of `trainer.evaluate` to `evaluate` for a block."""
    return EVALUATE.replaced(evaluate, on=trainer)


def evaluating_on_start(trainer: Trainer) -> contextlib.AbstractContextManager[None]:
    """For a block, make the training loop evaluate before its first step."""
    return EVAL_ON_START.replaced(True, on=trainer.args)


def drop_padding_from_predictions(trainer: Trainer) -> None:
    """Make the next evaluation drop the rows that were added to give every rank a full last batch."""
    if GATHER_FUNCTION.get(on=trainer) == trainer.accelerator.gather:
        GATHER_FUNCTION.set(trainer.accelerator.gather_for_metrics, on=trainer)


def after_save_callbacks(
    trainer: Trainer, *, each: Callable[[], None], last: Callable[[], None]
) -> contextlib.AbstractContextManager[None]:
    """For a block, run `each` after every callback's own `on_save`, even if that raises, and `last` after them all."""
    handler = trainer.callback_handler
    upstream_on_save = ON_SAVE.get(on=handler)
    one_by_one = functools.partial(call_on_save, trainer, each)
    is_replaced = "on_save" in vars(handler)  # By the script, or by a block around this one.
    return ON_SAVE.replaced(followed_by(upstream_on_save if is_replaced else one_by_one, last), on=handler)


def call_on_save(trainer: Trainer, each: Callable[[], None], args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
    """Do what the handler's `on_save` does, and run `each` after every callback's own, even if that raises."""
    handler = trainer.callback_handler
    for callback in handler.callbacks:
        alone = copy.copy(handler)
        alone.callbacks = [callback]
        try:
            control = type(handler).on_save(alone, args, state, control, **kwargs)
        finally:
            if has_own_on_save(callback):
                each()
    return control


def before_updates(trainer: Trainer, note: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """For a block, call `note` at the last moment before each step of the optimizer."""
    if not is_engine(engine := trainer.model_wrapped):
        handler = trainer.callback_handler
        return PRE_OPTIMIZER_STEP.replaced(followed_by(PRE_OPTIMIZER_STEP.get(on=handler), note), on=handler)
    upstream_step = ENGINE_STEP.get(on=engine)

    def step(*args: Any, **kwargs: Any) -> Any:
        note()
        return upstream_step(*args, **kwargs)

    return ENGINE_STEP.replaced(step, on=engine)


def has_own_on_save(callback: TrainerCallback) -> bool:
    """Return whether a callback does anything after a save."""
    return getattr(callback.on_save, "__func__", None) is not TrainerCallback.on_save


def replace_add_param_group(optimizer: Optimizer, add_param_group: Callable[[dict[str, Any]], None]) -> None:
    """Send this optimizer's calls of `add_param_group` to another function from now on."""
    ADD_PARAM_GROUP.set(add_param_group, on=optimizer)
