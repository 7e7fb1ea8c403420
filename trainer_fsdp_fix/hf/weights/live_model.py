"""`LiveModel`: a model in memory, which may be wrapped and sharded, under the names that transformers and PEFT use."""

import copy
import functools
import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from trainer_fsdp_fix.backends.base import Backend, Weight
from trainer_fsdp_fix.backends.modules import unwrap
from trainer_fsdp_fix.backends.quantization import attach_scales, scales_of, with_packed_marked
from trainer_fsdp_fix.backends.unwrapped_copy import unwrapped_copy
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.sharding.shard import TensorSpec

# For each model with adapters, the parameters that have been trained, including any that are frozen by now.
_trained: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()


class UnwrappedCopy(NamedTuple):
    """A model without wrappers or sharding, and its tensors by name. A tied tensor is there under each of its names."""

    module: nn.Module
    tensors: dict[str, torch.Tensor]


class LiveModel:
    """This rank's shards of a model's weights, and which of those weights a checkpoint holds.

    It is valid until the next forward pass, which may move the tensors that `weights` are views of.

    Attributes:
        backend: The model as its backend holds it.
        weights: Views of this rank's shards, in the same order on every rank.
        module: The model inside its wrappers. Its parameters are still sharded.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.backend.reshard()
        self.weights = with_packed_marked(backend.model, backend.weights())
        self.module = unwrap(backend.model)

    @property
    def has_adapters(self) -> bool:
        """Whether the model has PEFT adapters, as a `PeftModel` or through transformers' `add_adapter`."""
        return compat.is_peft_wrapper(self.module) or compat.has_native_adapter(self.module)

    @functools.cached_property
    def outline(self) -> object:
        """A value that is equal for two views of a model if they are saved in the same files."""
        weights = [(one.names, one.spec, one.trainable, one.is_buffer, one.is_packed) for one in self.weights]
        active = list(self.module.active_adapters()) if compat.has_native_adapter(self.module) else None  # type: ignore[operator]
        return type(self.module), active, weights, sorted(_trained.get(self.module, ()))

    def remember_trained(self, loaded: Iterable[str] = ()) -> None:
        """Mark the weights that are trainable now, and those named in `loaded`, as trained. Every rank must call it.

        Later checkpoints of a model with adapters then hold them even if they are frozen by that time.
        """
        if self.has_adapters:
            trainable = [weight.name for weight in self.weights if weight.trainable]
            _trained.setdefault(self.module, set()).update(loaded, trainable)

    def was_trained(self, weight: Weight) -> bool:
        """Return whether a weight is trainable, or is a parameter that `remember_trained` has marked."""
        return weight.trainable or (not weight.is_buffer and weight.name in _trained.get(self.module, ()))

    def to_keep(self, in_model_files: Collection[str]) -> list[Weight]:
        """Return the weights that a checkpoint holds: all, or with adapters those that training may have changed.

        `in_model_files` names the weights that the files of `from_pretrained` are made of. They are always kept.
        """
        if not self.has_adapters:
            return self.weights
        # A quantised model keeps its frozen weights in buffers.
        is_quantised = getattr(self.module, "hf_quantizer", None) is not None
        return [
            weight
            for weight in self.weights
            if self.was_trained(weight)
            or weight.name in in_model_files
            or (weight.is_buffer and not is_quantised and not weight.data.is_meta)
            or self.is_in_adapter(weight)
        ]

    def left_out(self, in_model_files: Collection[str]) -> list[Weight]:
        """Return the frozen parameters that a checkpoint does not hold: those that `to_keep` does not return."""
        kept = set(self.to_keep(in_model_files))
        return [weight for weight in self.weights if not (weight in kept or weight.is_buffer)]

    def is_in_adapter(self, weight: Weight) -> bool:
        """Return whether a weight's name contains an adapter's, as `lora_A.default.weight` contains `default`."""
        return not set(self.module.peft_config).isdisjoint(weight.name.split("."))  # type: ignore[arg-type]

    def unwrapped(
        self, dtype: torch.dtype | None = None, values: Mapping[str, torch.Tensor] | None = None
    ) -> UnwrappedCopy:
        """Return an unsharded copy of the model, which one rank can inspect or save without the others.

        Args:
            dtype: The precision of an export, for the meta parameters and the sub-configs. `None` changes nothing.
            values: The whole tensor for each weight, by its first name. By default the tensors are on the meta device.
                With values, the copy's tensors include the scales that bitsandbytes adds to a state dict.
        """
        has_values = values is not None
        if values is None:
            specs = {weight.name: exported_spec(weight, dtype) for weight in self.weights}
            values = {name: torch.empty(spec.shape, dtype=spec.dtype, device="meta") for name, spec in specs.items()}
        unwrapped, tensors = unwrapped_copy(self.backend.model, self.weights, values)
        attach_scales(self.backend.model, unwrapped)
        if has_values:
            tensors |= scales_of(unwrapped)
        if isinstance(unwrapped, PreTrainedModel):
            unwrapped.config = _config_for_saving(unwrapped.config, dtype)
        else:
            for inner in filter(_has_distributed_config, unwrapped.modules()):
                inner.config = _config_for_saving(inner.config, None)
        return UnwrappedCopy(unwrapped, tensors)


def exported_spec(weight: Weight, dtype: torch.dtype | None) -> TensorSpec:
    """Return a weight's type and shape in an export to `dtype`. Buffers and quantised layers keep their types."""
    return weight.spec if weight.is_buffer or weight.is_packed else cast_spec(weight.spec, dtype)


def cast_spec(spec: TensorSpec, dtype: torch.dtype | None) -> TensorSpec:
    """Return `spec` with the type `dtype`, if one is given. Integers and 8-bit floats keep their type."""
    if dtype is None or not spec.dtype.is_floating_point or spec.dtype.itemsize == 1:
        return spec
    return spec._replace(dtype=dtype)


def _has_distributed_config(module: nn.Module) -> bool:
    return isinstance(module, PreTrainedModel) and bool(getattr(module.config, "distributed_config", None))


def _config_for_saving(config: Any, dtype: torch.dtype | None) -> Any:
    """Return a copy of a config that `save_pretrained` may change, and can write from one rank."""
    config = copy.deepcopy(config)
    vars(config).pop("distributed_config", None)  # With it, `save_pretrained` would wait for the other ranks.
    if dtype is not None:  # `save_pretrained` records the weights' type at the top level only.
        for name in config.sub_configs:
            if sub_config := getattr(config, name, None):
                sub_config.dtype = dtype
    return config
