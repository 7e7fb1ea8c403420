"""Finds the state that TRL, PEFT and accelerate keep outside the model and the optimizer, and registers it.

Neither trl nor peft is imported here: a script that has not imported a class has no instance of it.
"""

import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from torch import nn

from trainer_fsdp_fix.backends.modules import unwrap
from trainer_fsdp_fix.checkpoint.state.registered import is_sharded_model
from trainer_fsdp_fix.formats import safe_pickle
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.trainer import preflight
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.hf.trainer.rollout import Rollout, uses_rollouts
from trainer_fsdp_fix.messages import logger
from trainer_fsdp_fix.sharding.names import numbered

PREFIXES = ("trl.", "peft.", "accelerate.")
"""The prefixes of the names that this module registers. Scripts may not use them."""

_ROLLOUT = "trl.rollout"
_ADAMSS_SCORES = ("exp_avg_ipt_A", "exp_avg_ipt_B", "exp_avg_unc_A", "exp_avg_unc_B")


class Register(Protocol):
    """A trainer's `register_state`."""

    def __call__(self, name: str, obj: object, *, optional: bool = False) -> None: ...


def register_before_callbacks(context: TrainerContext, register: Register) -> None:
    """Register what exists once the trainer has been made. Every rank must call it."""
    trainer = context.trainer
    callbacks = trainer.callback_handler.callbacks
    if uses_rollouts(trainer):
        register(_ROLLOUT, Rollout(trainer), optional=True)
    references = [one.ref_model for one in _instances(callbacks, "trl.trainer.callbacks", "SyncRefModelCallback")]
    if any(getattr(one, "update_ref_model", False) for one in _bema_callbacks(context)):
        references.append(getattr(trainer, "ref_model", None))
    for index, model in enumerate(references):
        if model is not None and not context.registry.holds(model):
            register(numbered("trl.ref_model", index), model)
    for index, one in enumerate(_instances(callbacks, "trl.experimental.sdpo.teacher_sync", "PEFTAdapterEMACallback")):
        register(numbered("trl.sdpo_teacher", index), _Attributes(one, "shadow_weights"))
    for index, one in enumerate(_instances(callbacks, "trl.experimental.sdft.teacher_sync", "PEFTAdapterEMACallback")):
        register(numbered("trl.sdft_teacher", index), _Attributes(one, "shadow_weights"))
    _register_adapters(context.wrapped, register)


def register_after_callbacks(context: TrainerContext, register: Register) -> None:
    """Register what callbacks may have made in `on_train_begin`. Every rank must call it."""
    for index, callback in enumerate(_bema_callbacks(context)):
        register(numbered("trl.bema", index), _Attributes(callback, "theta0_params", "ema_params"))
        register(numbered("trl.bema_model", index), _StateDict(callback.running_model))
    _register_accelerators_objects(context, register)


def warn_of_lost_rollout(context: TrainerContext) -> None:
    """Warn if a resume has left the trainer without a rollout that it had not finished with."""
    entry = context.registry.entries.get(_ROLLOUT)
    if entry and entry.obj.is_lost and not context.trainer.args.ignore_data_skip:
        logger.warning(
            "The run resumes between two uses of a rollout, but the checkpoint has no completions for this number of "
            "ranks and these batch sizes. They are generated again, so this run will differ from the one that was "
            "saved."
        )


class _Attributes:
    """Some attributes of an object, as its state."""

    def __init__(self, owner: object, *names: str) -> None:
        self._owner, self._names = owner, names

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self._owner, name) for name in self._names}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in self._names:
            setattr(self._owner, name, state[name])


class _StateDict:
    """An object that is saved by its state dict even if it is a module, and so may differ by rank."""

    def __init__(self, obj: Any) -> None:
        self._obj = obj

    def state_dict(self) -> Any:
        return self._obj.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._obj.load_state_dict(state)


class _AdaLoraBudget:
    """AdaLoRA's running importance scores, and the ranks that it has kept."""

    def __init__(self, allocator: Any) -> None:
        self._scores = _Attributes(allocator, "ipt", "exp_avg_ipt", "exp_avg_unc")
        self._config = allocator.peft_config

    def state_dict(self) -> dict[str, Any]:
        return {**self._scores.state_dict(), "rank_pattern": self._config.rank_pattern}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._scores.load_state_dict(state)
        self._config.rank_pattern = state["rank_pattern"]


class _AdamssSubspaces:
    """AdaMSS's running importance scores, and which subspaces it has frozen, layer by layer."""

    def __init__(self, layers: list[Any]) -> None:
        self._layers = layers

    def state_dict(self) -> dict[str, Any]:
        return {
            "scores": [_Attributes(layer, *_ADAMSS_SCORES).state_dict() for layer in self._layers],
            "trainable": [param.requires_grad for param in self._params()],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for layer, scores in zip(self._layers, state["scores"], strict=True):
            _Attributes(layer, *_ADAMSS_SCORES).load_state_dict(scores)
        for param, trainable in zip(self._params(), state["trainable"], strict=True):
            param.requires_grad_(trainable)

    def _params(self) -> list[nn.Parameter]:
        factors = [factor for layer in self._layers for factor in (layer.adamss_A, layer.adamss_B)]
        return [param for factor in factors for param in factor.parameters()]


def _register_adapters(model: nn.Module, register: Register) -> None:
    modules = list(model.modules())
    for index, tuner in enumerate(_instances(modules, "peft.tuners.adalora.model", "AdaLoraModel")):
        if allocator := vars(tuner).get("rankallocator"):  # An adapter that is not trained has none.
            register(numbered("peft.adalora", index), _AdaLoraBudget(allocator))
    for index, tuner in enumerate(_instances(modules, "peft.tuners.adamss.model", "AdamssModel")):
        if any(config.use_asa for config in tuner.peft_config.values()):
            layers = _instances(tuner.modules(), "peft.tuners.adamss.layer", "AdamssLayer")
            register(numbered("peft.adamss", index), _AdamssSubspaces(layers))


def _register_accelerators_objects(context: TrainerContext, register: Register) -> None:
    """Register what `register_for_checkpointing` was given. Stock ignores these, so one that is unfit only warns."""
    trainer, found, problem = context.trainer, {}, None
    saved_anyway = (unwrap(context.wrapped), compat.bare_optimizer(trainer.optimizer), trainer.lr_scheduler)
    for index, obj in enumerate(compat.prepared_by(trainer.accelerator).objects):
        bare = unwrap(obj) if isinstance(obj, nn.Module) else compat.bare_optimizer(obj)
        if context.registry.holds(obj) or any(bare is other for other in saved_anyway):
            continue
        name = f"accelerate.{index}.{re.sub('[^A-Za-z0-9_]', '_', type(bare).__name__)[:64]}"
        if is_sharded_model(obj):
            found[name] = obj
            continue
        try:
            safe_pickle.check(obj.state_dict(), f"the state of its {type(obj).__name__}")
        except Exception as error:
            problem = problem or str(error)
        else:
            found[name] = _StateDict(obj)
    reports = context.ranks.gather_distinct("accelerator's objects", (list(found), problem))
    for name, obj in found.items():
        if all(name in names for names, _ in reports.values()):
            register(name, obj)
    if len(reports) > 1 and not problem:
        problem = "the ranks do not have the same ones"
    if problem and context.ranks.is_main and preflight.saves_optimizer(context):
        logger.warning("Checkpoints leave out some objects that are registered with the accelerator: %s", problem)


def _bema_callbacks(context: TrainerContext) -> list[Any]:
    return _instances(context.trainer.callback_handler.callbacks, "trl.trainer.callbacks", "BEMACallback")


def _instances(objects: Iterable[object], module: str, class_name: str) -> list[Any]:
    kind = getattr(sys.modules.get(module), class_name, ())
    return [one for one in objects if isinstance(one, kind)]
