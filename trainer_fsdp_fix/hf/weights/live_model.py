"""A live model as transformers and PEFT see it: unwrapped, under its own names."""

import copy
import weakref
from collections.abc import Collection, Iterable, Mapping

import torch
from torch import nn
from transformers import PreTrainedModel

from trainer_fsdp_fix.backends.base import Backend, Weight
from trainer_fsdp_fix.backends.modules import unwrap
from trainer_fsdp_fix.backends.unwrapped_copy import unwrapped_copy
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.sharding.shard import TensorSpec

# For each model with adapters, the parameters that have been trained, including any that are frozen by now.
_trained: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()


class LiveModel:
    """Valid until the next forward pass, which may move the tensors that `weights` are views of."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.backend.reshard()
        self.weights = self.backend.weights()
        self.module = unwrap(backend.model)

    @property
    def has_adapters(self) -> bool:
        return compat.is_peft_wrapper(self.module) or compat.has_native_adapter(self.module)

    def remember_trained(self, loaded: Iterable[str] = ()) -> None:
        """Keep what is trainable now, and what was `loaded`, in all later saves. Every rank must call it."""
        if self.has_adapters:
            _trained.setdefault(self.module, set()).update(loaded, (w.name for w in self.weights if w.trainable))

    def was_trained(self, weight: Weight) -> bool:
        return weight.trainable or (not weight.is_buffer and weight.name in _trained.get(self.module, ()))

    def to_keep(self, published: Collection[str]) -> list[Weight]:
        """The weights that a checkpoint holds: all, or with adapters those that training may have changed."""
        if not self.has_adapters:
            return self.weights
        quantised = getattr(self.module, "hf_quantizer", None) is not None  # Its buffers are the frozen weights.
        return [
            weight
            for weight in self.weights
            if self.was_trained(weight)
            or weight.name in published
            or (weight.is_buffer and not quantised and not weight.data.is_meta)
            or self.is_in_adapter(weight)
        ]

    def left_out(self, published: Collection[str]) -> list[Weight]:
        """The frozen parameters that a checkpoint does not hold."""
        kept = set(self.to_keep(published))
        return [weight for weight in self.weights if not (weight in kept or weight.is_buffer)]

    def is_in_adapter(self, weight: Weight) -> bool:
        """Whether a weight belongs to one of the adapters, which PEFT shows by putting its name in the weight's."""
        return not set(self.module.peft_config).isdisjoint(weight.name.split("."))  # type: ignore[arg-type]

    def unwrapped(
        self, dtype: torch.dtype | None = None, values: Mapping[str, torch.Tensor] | None = None
    ) -> tuple[nn.Module, dict[str, torch.Tensor]]:
        """An unsharded copy that one rank can save, and its tensors by name. They are `values`, or have no data."""
        if values is None:
            specs = {weight.name: exported_spec(weight, dtype) for weight in self.weights}
            values = {name: torch.empty(spec.shape, dtype=spec.dtype, device="meta") for name, spec in specs.items()}
        unwrapped, tensors = unwrapped_copy(self.backend.model, self.weights, values)
        if isinstance(unwrapped, PreTrainedModel):
            unwrapped.config = config = copy.deepcopy(unwrapped.config)
            vars(config).pop("distributed_config", None)  # With it, save_pretrained would be a collective.
            for name in config.sub_configs if dtype else ():
                if part := getattr(config, name, None):
                    part.dtype = dtype
        return unwrapped, tensors


def exported_spec(weight: Weight, dtype: torch.dtype | None) -> TensorSpec:
    """`dtype` applies to parameters, as in `from_pretrained`. Buffers and quantised weights keep their type."""
    return weight.spec if weight.is_buffer else cast_spec(weight.spec, dtype)


def cast_spec(spec: TensorSpec, dtype: torch.dtype | None) -> TensorSpec:
    """Integers and 8-bit floats keep their type."""
    return spec._replace(dtype=dtype) if dtype and spec.dtype.is_floating_point and spec.dtype.itemsize > 1 else spec
