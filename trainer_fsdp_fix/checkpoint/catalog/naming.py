"""The names of checkpoints in a folder that holds a series of them."""

import re
from enum import Enum

EARLIER_PREFIX = "earlier-"
DAMAGED_PREFIX = "damaged-"


class Naming(Enum):
    """A scheme of numbered names. The value is what stands before the number."""

    STEPS = "checkpoint-"
    """Trainer's, in which the number is the step."""
    SAVES = "checkpoint_"
    """accelerate's, in which the number counts the saves to the folder."""

    def __init__(self, prefix: str) -> None:
        self._pattern = re.compile(f"{prefix}([0-9]+)|{EARLIER_PREFIX}{prefix}([0-9]+)-[0-9a-f]{{8}}")

    @classmethod
    def of(cls, name: str) -> "Naming | None":
        """Return the scheme that a name belongs to, if any."""
        return next((naming for naming in cls if naming.number_of(name) is not None), None)

    def number_of(self, name: str) -> int | None:
        """Return 500 for `checkpoint-500` and for its `earlier_name`, and `None` for a name of any other form."""
        match = self._pattern.fullmatch(name)
        return int(match[1] or match[2]) if match else None


def step_of(name: str) -> int | None:
    """Return the step in a name that Trainer gives, such as `checkpoint-500`."""
    return Naming.STEPS.number_of(name)


def earlier_name(name: str, tag: str) -> str:
    """Return the name for a good checkpoint that has to make way for a new one. It stays in the catalog."""
    return f"{EARLIER_PREFIX}{name}-{tag[:8]}"


def is_earlier_name_of(other: str, name: str) -> bool:
    """Return whether `earlier_name` may have made `other` of `name`."""
    return re.fullmatch(f"{EARLIER_PREFIX}{re.escape(name)}-[0-9a-f]{{8}}", other) is not None


def damaged_name(name: str, tag: str) -> str:
    """Return the name for a corrupt checkpoint, under which neither a resume nor pruning sees it."""
    return f"{DAMAGED_PREFIX}{name}-{tag[:8]}"
