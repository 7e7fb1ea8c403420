"""Walks the objects that a data pipeline refers to, up to a limit, to find its random generators and streams."""

import functools
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

_MOST_OBJECTS = 10_000
_MOST_ITEMS = 256  # A longer list or dict is taken for data.
_LEAVES = (str, bytes, int, float, type(None), type, types.ModuleType, torch.Tensor, np.ndarray)
_CONTAINERS = (dict, list, tuple, deque)
_SAMPLE_METHODS = ("__call__", "__getitem__", "__getitems__", "__iter__", "__next__", "forward")
_PACKAGES_WITHOUT_DATA = ("logging", __name__.partition(".")[0])

Getter = Callable[[], Any]


class Found(NamedTuple):
    """An object that `walk` has come to."""

    path: str
    value: Any
    owner: Any
    get: Getter
    """Returns the current value at `path`, since the owner may replace the object."""


def walk(roots: Mapping[str, Any]) -> Iterator[Found]:
    """Yield each object once, nearest first. No property or other code of the objects is run."""
    queue = deque(Found(name, value, None, functools.partial(roots.get, name)) for name, value in roots.items())
    seen: dict[int, Any] = {}  # Holds the objects, so that their ids stay theirs.
    while queue and len(seen) < _MOST_OBJECTS:
        found = queue.popleft()
        if id(found.value) in seen:
            continue
        seen[id(found.value)] = found.value
        yield found
        for name, get in _members(found.value):
            if not issubclass(type(value := get()), _LEAVES):
                queue.append(Found(f"{found.path}.{name}", value, found.value, get))


def package_of(value: object) -> str:
    """Return the top-level package that defines an object's class."""
    return str(type(value).__module__).partition(".")[0]


def _members(value: Any) -> Iterator[tuple[str, Getter]]:
    kind = type(value)
    if issubclass(kind, _LEAVES) or package_of(value) in _PACKAGES_WITHOUT_DATA:
        return
    if issubclass(kind, nn.Module) and _has_parameters(value):  # A module with parameters is not a transform.
        return
    if issubclass(kind, _CONTAINERS):
        yield from _items_of(value)
        if kind not in _CONTAINERS:
            yield from _attributes_of(value)
    elif kind is types.FunctionType:
        yield from _variables_of(value)
    elif kind is functools.partial:
        yield from _entries({"func": value.func, "args": value.args, "keywords": value.keywords})
    elif kind in (types.MethodType, types.BuiltinMethodType):
        yield from _entries({"self": value.__self__, "func": getattr(value, "__func__", None)})
    else:
        yield from _attributes_of(value)


def _has_parameters(module: nn.Module) -> bool:
    try:
        return next(nn.Module.parameters(module), None) is not None
    except AttributeError:  # A transform works without calling `Module.__init__`, if it has its own `__call__`.
        return False


def _items_of(container: Any) -> Iterator[tuple[str, Getter]]:
    """Yield a container's items through the built-in type's methods. Those of a subclass may load or draw samples."""
    builtin: Any = next(kind for kind in _CONTAINERS if issubclass(type(container), kind))
    if builtin.__len__(container) <= _MOST_ITEMS:
        yield from _entries(container if builtin is dict else dict(enumerate(builtin.__iter__(container))))


def _entries(mapping: dict[Any, Any]) -> Iterator[tuple[str, Getter]]:
    for key, value in list(dict.items(mapping)):
        if not issubclass(type(value), _LEAVES) and isinstance(key, str | int):
            yield str(key), functools.partial(dict.get, mapping, key)


def _variables_of(function: types.FunctionType) -> Iterator[tuple[str, Getter]]:
    """Yield a function's closure, its defaults, and the global variables that it names."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield name, functools.partial(_content_of, cell)
    yield from _entries({"defaults": function.__defaults__})
    for name in _names_in(function.__code__):
        value = function.__globals__.get(name)
        if not isinstance(value, types.FunctionType) or value.__module__ == function.__module__:
            yield name, functools.partial(function.__globals__.get, name)


def _attributes_of(value: Any) -> Iterator[tuple[str, Getter]]:
    """Yield an object's attributes, and from its classes the slots, shared values and methods that make samples."""
    if type(value).__dictoffset__:
        yield from _entries(vars(value))
    used = _names_used_for_samples(type(value))  # type: ignore[arg-type]
    for kind in type(value).__mro__[:-1]:
        for name, member in vars(kind).items():
            if isinstance(member, types.MemberDescriptorType) and "__slots__" in vars(kind):
                yield name, functools.partial(_content_of_slot, member, value)
            elif name in used or package_of(member) in ("random", "numpy", "torch"):
                yield f"{kind.__name__}.{name}", functools.partial(vars(kind).get, name)


def _names_in(code: types.CodeType) -> Iterator[str]:
    """Yield the globals and attributes that a function names, also in its comprehensions and inner functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


@functools.lru_cache(maxsize=256)
def _names_used_for_samples(kind: type) -> set[str]:
    """Return the names of the methods that make samples, and all that they name, through any helper methods."""
    used: set[str] = set()
    pending = list(_SAMPLE_METHODS)
    while pending:
        if (name := pending.pop()) in used:
            continue
        used.add(name)
        for base in kind.__mro__:
            if type(method := vars(base).get(name)) is types.FunctionType:
                pending += _names_in(method.__code__)
    return used


def _content_of_slot(slot: types.MemberDescriptorType, owner: Any) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:  # The slot has no value yet. `getattr` would go on to the owner's `__getattr__`.
        return None


def _content_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None
