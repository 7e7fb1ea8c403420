"""Makes a sharded model stand in for a whole one, so that code which has a reference to it can run on one rank."""

import contextlib
import copy
from collections.abc import Iterator

from torch import nn

from trainer_fsdp_fix.backends.modules import named_modules, unsaved_buffers_of, unwrap
from trainer_fsdp_fix.backends.unwrapped_copy import calls_redirected

_WRAPPER_METHODS = ("forward", "state_dict", "load_state_dict")


@contextlib.contextmanager
def standing_in(whole: nn.Module, model: nn.Module, *, keeps_attributes: bool) -> Iterator[None]:
    """For a block, give each module of `model` the class and attributes of its counterpart in `whole`.

    `whole` is an `unwrapped_copy` of it with tensors on the CPU. No other thread may be using `model`. With
    `keeps_attributes`, the plain attributes that the block sets on a module outlast it.
    """
    _move_unsaved_buffers(whole)
    with contextlib.ExitStack() as stack:
        if model is not unwrap(model):
            stack.enter_context(calls_redirected(model, **{name: getattr(whole, name) for name in _WRAPPER_METHODS}))
        for live, counterpart in _counterparts(model, whole).items():
            if keeps_attributes:
                stack.callback(_take_new_attributes, live, counterpart, dict(vars(counterpart)))
            stack.enter_context(_disguised(live, counterpart))
        yield


def point_helpers_at(whole: nn.Module, model: nn.Module) -> None:
    """Give `whole` its own copies of the attributes that refer back to a module of `model`, as a model card's does.

    That reaches fewer references than `standing_in`, but leaves `model` alone.
    """
    _move_unsaved_buffers(whole)
    counterparts = _counterparts(model, whole)
    for module in counterparts.values():
        for name, helper in list(vars(module).items()):
            attributes = {} if callable(helper) else getattr(helper, "__dict__", {})
            modules = {key: unwrap(value) for key, value in attributes.items() if isinstance(value, nn.Module)}
            if references := {key: counterparts[value] for key, value in modules.items() if value in counterparts}:
                vars(module)[name] = own = copy.copy(helper)
                vars(own).update(references)


def _counterparts(model: nn.Module, whole: nn.Module) -> dict[nn.Module, nn.Module]:
    copies = dict(named_modules(whole))
    return {live: copies[prefix] for prefix, live in named_modules(model)}


def _move_unsaved_buffers(whole: nn.Module) -> None:
    for entry in unsaved_buffers_of(whole):
        if not entry.tensor.is_meta:
            entry.module._buffers[entry.attribute] = entry.tensor.cpu()


@contextlib.contextmanager
def _disguised(live: nn.Module, counterpart: nn.Module) -> Iterator[None]:
    kind, attributes = type(live), vars(live)
    object.__setattr__(live, "__dict__", vars(counterpart))
    object.__setattr__(live, "__class__", type(counterpart))
    try:
        yield
    finally:
        object.__setattr__(live, "__class__", kind)
        object.__setattr__(live, "__dict__", attributes)


def _take_new_attributes(live: nn.Module, counterpart: nn.Module, before: dict[str, object]) -> None:
    """Copy to `live` the attributes of `counterpart` that have been added or replaced since `before`."""
    for name, value in vars(counterpart).items():
        if name not in before or value is not before[name]:
            vars(live)[name] = value
