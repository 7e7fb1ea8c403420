"""The types with which a patch is declared and applied.

A declaration names its target as text, so declaring a patch imports nothing and changes nothing.
"""

import contextlib
import enum
import importlib
import pkgutil
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from packaging.version import Version

from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.hf.patches import scoped


class Lifetime(enum.Enum):
    """How long a change lasts. The values are the words of the docs."""

    PROCESS = "the process"
    OBJECT = "the object's life"
    TRAINING = "`train()`"
    BLOCK = "one operation"


@dataclass(frozen=True)
class Versions:
    """The releases of `package` from `since` up to, but not including, `before`.

    A pre-release sorts ahead of its release. End a bound with `.dev0` to count the two as one.
    """

    package: str
    since: str | None = None
    before: str | None = None

    def __contains__(self, version: str) -> bool:
        if self.since is not None and Version(version) < Version(self.since):
            return False
        return self.before is None or Version(version) < Version(self.before)


@dataclass(frozen=True)
class UpstreamAttribute:
    """An attribute of another library that this package relies on, and that a new release could remove.

    Attributes:
        target: Where it is, as `module:name` or `module:Class.name`.
        reason: Why the package needs it, as Markdown for the docs.
        versions: The releases with which it is needed, or `None` for all supported ones.
        per_instance: Whether instances have it and their class does not. It cannot be looked for without one.
    """

    target: str
    _: KW_ONLY
    reason: str
    versions: Versions | None = None
    per_instance: bool = False

    @property
    def module(self) -> str:
        """The part of `target` before the colon."""
        return self.target.partition(":")[0]

    @property
    def name(self) -> str:
        """The last part of `target`."""
        return self.target.replace(":", ".").rpartition(".")[2]

    def is_needed(self) -> bool:
        """Return whether the installed release is one of `versions`."""
        return self.versions is None or _installed_version(self.versions.package) in self.versions

    def check(self) -> None:
        """Raise `UnsupportedSetupError` if the attribute is needed, can be looked for, and has gone."""
        if not self.per_instance and self.is_needed():
            self.get()

    def get(self, *, on: object = None) -> Any:
        """Return the attribute of the instance `on`, or else of the declared module or class.

        Raises:
            UnsupportedSetupError: The attribute has gone.
        """
        return getattr(self._holder(on), self.name)

    def _holder(self, instance: object) -> object:
        """Return the object that has the attribute, or raise if it does not have it."""
        holder = self._declared_holder() if instance is None else instance
        if not hasattr(holder, self.name):
            raise self._gone()
        return holder

    def _declared_holder(self) -> object:
        try:
            return pkgutil.resolve_name(self.target.removesuffix(self.name).removesuffix("."))
        except (ImportError, AttributeError) as error:
            raise self._gone() from error

    def _gone(self) -> UnsupportedSetupError:
        dotted = self.target.replace(":", ".")
        package = dotted.partition(".")[0]
        return UnsupportedSetupError(
            f"{package} {_installed_version(package)} no longer has {dotted}, which checkpoints rely on. "
            f"Upgrade trainer_fsdp_fix, or install an earlier {package}."
        )


@dataclass(frozen=True, kw_only=True)
class Patch(UpstreamAttribute):
    """A change to an attribute of another library.

    `set` and `replaced` change the instance `on`, or else the declared module or class. They do nothing on releases
    that do not need the patch, and raise `UnsupportedSetupError` if the attribute has gone.
    """

    lifetime: Lifetime

    def set(self, value: object, *, on: object = None) -> None:
        """Replace the attribute for good."""
        if self.is_needed():
            setattr(self._holder(on), self.name, value)

    def replaced(self, value: object, *, on: object = None) -> contextlib.AbstractContextManager[None]:
        """Replace the attribute of a module or an instance for the length of a block."""
        if not self.is_needed():
            return contextlib.nullcontext()
        return scoped.replaced(self._holder(on), self.name, value)


@dataclass(frozen=True)
class SideEffect:
    """A change that is only listed in the docs: it has no attribute to look for, or a layer below `hf` makes it.

    Attributes:
        target: What is changed, such as an environment variable, as Markdown for the docs.
        reason: Why, likewise.
        lifetime: How long the change lasts.
    """

    target: str
    _: KW_ONLY
    reason: str
    lifetime: Lifetime


Declaration = UpstreamAttribute | SideEffect


def declared_in(module_name: str) -> list[Declaration]:
    """Return the declarations among the globals of a module, in the order of its source."""
    return [value for value in vars(importlib.import_module(module_name)).values() if isinstance(value, Declaration)]


def check_all(declarations: Iterable[Declaration]) -> None:
    """Raise `UnsupportedSetupError` for the first declared attribute that is needed and has gone."""
    for declaration in declarations:
        if isinstance(declaration, UpstreamAttribute):
            declaration.check()


def _installed_version(package: str) -> str:
    return str(importlib.import_module(package).__version__)
