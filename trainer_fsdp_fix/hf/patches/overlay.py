"""`Overlay`: shows one caller other values for some attributes of an object, without changing the object."""

from typing import Any


class Overlay:
    """Stands for `target`, except that the attributes in `shown` have those values. Assignments go to `target`."""

    def __init__(self, target: object, /, **shown: object) -> None:
        vars(self).update(shown, _overlaid=target)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_overlaid"], name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._overlaid, name, value)
