"""Checks and restores a trainer's registered state as a run begins.

What is registered before the loop is restored ahead of every callback's `on_train_begin`, and what a callback registers
there is restored at once. Only when all callbacks have had their turn is it known which saved state nobody claims.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from trainer_fsdp_fix.backends.modules import unwrap
from trainer_fsdp_fix.checkpoint.load.opening import OpenCheckpoint
from trainer_fsdp_fix.checkpoint.save.replica_check import check_replicas
from trainer_fsdp_fix.checkpoint.state import registered, rng
from trainer_fsdp_fix.errors import CheckpointError, UnsupportedSetupError
from trainer_fsdp_fix.hf.trainer import library_state, preflight
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.hf.trainer.state_registry import StateRegistry
from trainer_fsdp_fix.messages import listing, logger
from trainer_fsdp_fix.sharding.names import registered_item


def register_state(self: Any, name: str, obj: object, *, optional: bool = False) -> None:
    """Save `obj` in each checkpoint, and restore it at a resume. Every rank must register the same names.

    Call it before `train()`, or in a callback's `on_train_begin`, where a resume restores `obj` before it returns.

    Args:
        name: Identifies the state in checkpoints: ASCII letters, digits, `_`, `-` and `.`.
        obj: A module in its outermost wrapper, an object with `state_dict` and `load_state_dict`, or a random
            generator of Python, NumPy or torch.
        optional: Whether a resume leaves `obj` as it is, instead of raising, if the checkpoint lacks it. It then
            also does so if the state differed by rank and the number of ranks has changed.

    Raises:
        TypeError: If `obj` is none of these.
        ValueError: If the name is invalid, reserved or taken.
        RuntimeError: If training is past `on_train_begin`.
    """
    if isinstance(name, str) and name.startswith(library_state.PREFIXES):
        raise ValueError(f"{name!r} cannot name registered state: {listing(library_state.PREFIXES)} are reserved.")
    if adapter := vars(self).get("_fsdp_safe"):
        adapter.registered_state.register(name, obj, optional=optional)
    else:  # A subclass has not called `Trainer.__init__` yet.
        StateRegistry(self).add(name, obj, optional=optional)


class RegisteredState:
    """Restores and checks one trainer's registered state. Every rank must call each method, in the order below."""

    def __init__(self, context: TrainerContext) -> None:
        self._context, self._registry = context, context.registry
        self._checkpoint: OpenCheckpoint | None = None
        self._has_begun = self._is_closed = False

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Surround one training loop. `auto_find_batch_size` starts several."""
        entries = self._registry.entries
        for name in [name for name in entries if name.startswith(library_state.PREFIXES)]:
            del entries[name]  # The model or the callbacks may have been replaced since the last run.
        self._registry.restored = []
        try:
            yield
        finally:
            self._checkpoint, self._has_begun, self._is_closed = None, False, False
            for entry in entries.values():
                entry.is_replaceable = True

    def begin(self, checkpoint: OpenCheckpoint | None) -> None:
        """Restore all that has been registered so far, and the state of other libraries."""
        context = self._context
        with context.ranks.together("find the state to save"):
            library_state.register_before_callbacks(context, self.register)
            self._require_same_names()
        self._checkpoint, self._has_begun = checkpoint, True
        for name in sorted(self._registry.entries):
            self._restore(name)

    def register(self, name: str, obj: object, *, optional: bool = False) -> None:
        """Do the work of `register_state`."""
        if self._is_closed:
            raise RuntimeError(
                f"{name!r} is registered too late for a resume to restore it. Call register_state before train(), or "
                "in a callback's on_train_begin."
            )
        model = getattr(self._context.trainer, "model", None)
        if isinstance(obj, nn.Module) and model is not None and unwrap(obj) is unwrap(model):
            raise ValueError(f"{name!r} is the trainer's own model, which every checkpoint holds already.")
        self._registry.add(name, obj, optional=optional)
        if self._has_begun:
            self._restore(name)

    def close(self) -> None:
        """Refuse further registrations. Raise if a save would fail, and warn of what a resume has not restored."""
        if self._is_closed:
            return
        with self._context.ranks.together("find the state to save"):
            library_state.register_after_callbacks(self._context, self.register)
            self._require_same_names()
        self._is_closed = True
        for name, entry in self._registry.entries.items():
            if rng.is_generator(entry.obj):  # A loader that reads ahead may draw from it.
                self._context.data_position.track(name, entry.obj)
        self._check_models()
        self.check_states()
        if self._checkpoint and self._context.ranks.is_main:
            self._warn_of_unmatched_names(self._checkpoint)
            library_state.warn_of_lost_rollout(self._context)

    def check_states(self) -> None:
        """Raise if an object's state could not be read back. Call it again after step 1, which may add to it."""
        if self._registry.entries and preflight.saves_optimizer(self._context):
            with self._context.ranks.together("prepare to save the registered state"):
                for name, state in self._registry.states().items():
                    registered.SavedObject(name, state).check()

    def _check_models(self) -> None:
        """Plan the save of each model, which shows whether its shards cover it, and compare its replicas."""
        if not preflight.saves_optimizer(self._context):
            return
        manager, ranks = self._context.manager, self._context.ranks
        for item, module in self._registry.models().items():
            with ranks.together(f"prepare to save {item}"):
                manager.check_layout(module)
                try:
                    for tensors in manager.planner.plan(registered.model_items(item, module), writers=[0]).tensors:
                        check_replicas(tensors.shards, tensors.plan.coverage, ranks)
                except CheckpointError as error:
                    error.args = (f"{error} If the module is sharded, register its outermost wrapper.",)
                    raise

    def _require_same_names(self) -> None:
        mine = [f"{name} (a model)" if self._is_model(name) else name for name in sorted(self._registry.entries)]
        reports = self._context.ranks.gather_distinct("registered names", mine)
        if len(reports) > 1:
            found = (f"rank {rank} has {listing(names) or 'nothing'}" for rank, names in reports.items())
            raise UnsupportedSetupError(
                f"the ranks have registered different state: {listing(found, 3, '; ')}. Take register_state out of any "
                "`if` that tests the rank."
            )

    def _is_model(self, name: str) -> bool:
        return registered.is_model(self._registry.entries[name].obj)

    def _is_required(self, name: str) -> bool:
        """Return whether a resume fails without this state. Libraries' state is never required, as in stock."""
        is_waived = self._registry.entries[name].optional or self._context.config.allow_fresh_optimizer
        return not (is_waived or name.startswith(library_state.PREFIXES))

    def _restore(self, name: str) -> None:
        if self._checkpoint is None:
            return
        manager, entry, item = self._context.manager, self._registry.entries[name], registered_item(name)
        if name not in registered.names_in(self._checkpoint.source):
            if self._is_required(name):
                raise CheckpointError(
                    f"could not load {self._checkpoint.folder.name}: it has no state for {name!r}. To start that "
                    "anew, register it with optional=True."
                )
            return
        checkpoint = OpenCheckpoint(self._checkpoint.source, 0, subject=f"{name!r} from ")
        with checkpoint.loading():
            was_model = checkpoint.source.holds(item)
            if was_model and isinstance(entry.obj, nn.Module):
                manager.check_layout(entry.obj)
                manager.load(checkpoint, registered.model_items(item, entry.obj))
            elif was_model or registered.is_sharded_model(entry.obj):
                raise CheckpointError(
                    f"it was saved as {'a model' if was_model else 'a state dict'}, which this "
                    f"{type(entry.obj).__name__} cannot take. {registered.TO_START_ANEW}"
                )
            else:
                state = registered.ObjectState(name, entry.obj, self._context.trainer.args.device)
                if entry.optional and not state.is_exact_from(checkpoint.source):
                    return
                manager.load(checkpoint, [state])
        if name not in self._registry.restored:
            self._registry.restored.append(name)

    def _warn_of_unmatched_names(self, checkpoint: OpenCheckpoint) -> None:
        entries, saved = self._registry.entries, registered.names_in(checkpoint.source)
        if absent := sorted(name for name, entry in entries.items() if name not in saved and not entry.optional):
            logger.warning(
                "%s has no state for: %s. These stay as the script made them, so this run may differ from the one that "
                "was saved.",
                checkpoint.folder.name,
                listing(absent),
            )
        if unused := sorted(saved - entries.keys()):
            logger.warning(
                "%s has state that this run has not registered: %s. It is not restored, and later checkpoints will not "
                "hold it. To keep it, register it as the run that saved it did.",
                checkpoint.folder.name,
                listing(unused),
            )
