"""`StateRegistry`: the further state that has been registered with one trainer, by name."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from trainer_fsdp_fix.checkpoint.save.pending import PendingSave
from trainer_fsdp_fix.checkpoint.state import registered, rng
from trainer_fsdp_fix.sharding.names import registered_item

# A name becomes part of a path.
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}")


@dataclass
class Registration:
    """One registered object."""

    obj: Any
    optional: bool = False
    is_replaceable: bool = False
    """Whether a run has ended since it was registered. Another object may then be registered under its name."""


class StateRegistry:
    """What is registered with a trainer, and how it is added to a save. `registered_state` has what a run does with it.

    Attributes:
        restored: The names that the latest `train()` has restored so far, in order.
    """

    def __init__(self, trainer: object) -> None:
        self._trainer = trainer
        self.restored: list[str] = []

    @property
    def entries(self) -> dict[str, Registration]:
        """The registrations. The trainer holds them, so they are pickled with it and may precede its constructor."""
        return vars(self._trainer).setdefault("_fsdp_safe_registered", {})

    def add(self, name: str, obj: object, *, optional: bool = False) -> None:
        """Record a registration, or raise `TypeError` or `ValueError` for one that could not be saved."""
        if not isinstance(name, str):
            raise TypeError(
                f"register_state takes a name and then the object, but the name is a {type(name).__name__}."
            )
        if not _NAME.fullmatch(name):
            raise ValueError(
                f"{name!r} cannot name registered state. Use 1 to 100 ASCII letters, digits, '_', '-' and '.', and "
                "begin with neither of the last two."
            )
        if isinstance(obj, type) or not (registered.has_state_dict(obj) or rng.is_generator(obj)):
            raise TypeError(
                f"{name!r} cannot be saved, being a {type(obj).__name__}. Register a module, an object with state_dict "
                "and load_state_dict, or a seedable generator of random, NumPy or torch."
            )
        before = self.entries.get(name)
        if before and before.obj is not obj and not before.is_replaceable:
            raise ValueError(f"{name!r} is already registered, for another {type(before.obj).__name__}. Rename one.")
        self.entries[name] = Registration(obj, optional)

    def holds(self, obj: object) -> bool:
        """Return whether an object is registered under any name."""
        return any(entry.obj is obj for entry in self.entries.values())

    def models(self) -> dict[str, nn.Module]:
        """Return the modules that are saved as models, by item name, in the same order on every rank."""
        return {registered_item(name): obj for name, obj in self._sorted() if registered.is_model(obj)}

    def states(self) -> dict[str, Any]:
        """Return the state of each object that is not a model, by name. It uses no collective, and copies no tensor."""
        return {name: registered.state_of(obj) for name, obj in self._sorted() if not registered.is_model(obj)}

    def add_to(self, pending: PendingSave, states: Mapping[str, Any]) -> None:
        """Add the models as they are now, and a result of `states`. Every rank must call it, after adding the model.

        Its only collectives are those of `pending.ranks`.
        """
        for item, module in self.models().items():
            if not pending.holds(item):
                pending.add(registered.model_items(item, module))
        pending.add(registered.SavedObject(name, state) for name, state in states.items())

    def _sorted(self) -> list[tuple[str, Any]]:
        return [(name, self.entries[name].obj) for name in sorted(self.entries)]
