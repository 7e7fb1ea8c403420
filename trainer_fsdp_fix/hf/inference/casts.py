"""Gives an unwrapped copy the mixed precision of the live model, whose backend casts in hooks that the copy lacks."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import nn

from trainer_fsdp_fix.backends.mixed_precision import Casts
from trainer_fsdp_fix.backends.modules import named_modules
from trainer_fsdp_fix.hf import compat


class MixedPrecision:
    """Casts an unwrapped copy's buffers, and the inputs and outputs of its modules.

    Any module may be called from outside: `generate` calls the encoder without going through the model's `forward`.
    Such a call gets what that `forward` would have got, which is cast inputs and accelerate's autocast.
    """

    def __init__(self, unwrapped: nn.Module, casts: Mapping[str, Casts], device: torch.device) -> None:
        self._unwrapped, self._casts, self._device = unwrapped, casts, device
        self._autocasts = any(compat.forward_autocasts(module) for module in unwrapped.modules())
        self._depth = 0

    def apply(self) -> None:
        """Change the copy in place. The live model shares no module with it, and keeps its buffers."""
        if not any(any(casts) for casts in self._casts.values()):
            return
        by_module = {module: self._casts[prefix] for prefix, module in named_modules(self._unwrapped)}
        for module, casts in by_module.items():
            for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                setattr(module, name, cast_floats(buffer, casts.buffers))
            module.forward = self._with_casts(module.forward, casts)

    def model_inputs(self, inputs: Any) -> Any:
        """Return `inputs` as the model's own `forward` would see them."""
        return cast_floats(inputs, self._casts[""].entry)

    def _with_casts(self, forward: Callable[..., Any], casts: Casts) -> Callable[..., Any]:
        @functools.wraps(forward)  # `generate` reads the signature.
        def call(*args: Any, **kwargs: Any) -> Any:
            entry = None if self._depth else casts.entry
            args, kwargs = cast_floats((args, kwargs), casts.inputs or entry)
            self._depth += 1
            try:
                with self._autocast(entry):
                    return cast_floats(forward(*args, **kwargs), casts.outputs)
            finally:
                self._depth -= 1

        return call

    def _autocast(self, dtype: torch.dtype | None) -> contextlib.AbstractContextManager[Any]:
        if self._autocasts and dtype in (torch.bfloat16, torch.float16):
            return torch.autocast(self._device.type, dtype)
        return contextlib.nullcontext()


def cast_floats(value: Any, dtype: torch.dtype | None) -> Any:
    """Cast the floating-point tensors in a nested value. A container with nothing to cast stays the same object."""
    if dtype is None:
        return value
    if isinstance(value, torch.Tensor):
        return value.to(dtype) if value.is_floating_point() else value
    if isinstance(value, list | tuple):
        items = [cast_floats(item, dtype) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, MutableMapping):
        parts, assign = dict(value), type(value).__setitem__
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        assign = object.__setattr__  # type: ignore[assignment]  # It may be frozen.
    else:
        return value
    changed = {key: new for key, old in parts.items() if (new := cast_floats(old, dtype)) is not old}
    result = copy.copy(value) if changed else value
    for key, new in changed.items():
        assign(result, key, new)  # type: ignore[arg-type]
    return result
