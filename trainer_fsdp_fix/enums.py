"""`StrEnum`, which the standard library has only from Python 3.11 on."""

from enum import Enum


class StrEnum(str, Enum):
    """An enum whose members are strings, and print as their values."""

    def __str__(self) -> str:
        return str(self.value)
