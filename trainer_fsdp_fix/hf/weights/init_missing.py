"""Makes values for the tensors that no file holds: non-persistent buffers, and new weights such as a task's head."""

from collections.abc import Collection, Iterator, Mapping

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import PreTrainedModel

from trainer_fsdp_fix.backends.base import Weight
from trainer_fsdp_fix.backends.modules import named_modules, unsaved_buffers_of
from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.patches.transformers_model import without_zero_init
from trainer_fsdp_fix.hf.weights.live_model import LiveModel
from trainer_fsdp_fix.messages import listing
from trainer_fsdp_fix.sharding.names import MODEL


def unsaved_buffers(model: LiveModel) -> dict[str, torch.Tensor]:
    """Return new values, by name, for non-persistent buffers such as rotary frequencies. The model is not changed.

    Raises:
        UnsupportedSetupError: Such a buffer is on the meta device, and there is no way to compute it.
    """
    live = {name: buffer for name, _, _, buffer in unsaved_buffers_of(model.module)}
    if not live:
        return {}
    unwrapped = model.unwrapped().module
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), without_zero_init():
        values = _buffers_from_constructors(unwrapped)
        values |= _buffers_from_reset_parameters(unwrapped, skip=values.keys())
    if lost := [name for name, buffer in live.items() if buffer.is_meta and name not in values]:
        raise UnsupportedSetupError(
            f"{listing(lost)} is on the meta device, and no file holds such a buffer. Build the model under "
            "accelerate.init_empty_weights(), which leaves buffers real, or set it in its module's reset_parameters."
        )
    return values


def set_buffers(model: LiveModel, values: Mapping[str, torch.Tensor]) -> None:
    """Replace non-persistent buffers with the `values` that `unsaved_buffers` made, each on the device it is on."""
    for name, module, attribute, buffer in unsaved_buffers_of(model.module):
        if name in values:
            setattr(module, attribute, values[name].to(buffer.device))


def initialise(model: LiveModel, names: Collection[str], seed: int) -> None:
    """Give this rank's shards of the named weights the values that they would have in a new model.

    Each rank makes the whole tensors of one module at a time and keeps its shards, so all must pass the same `seed`.

    Raises:
        UnsupportedSetupError: A weight is outside any transformers model, and its module has no `reset_parameters`.
    """
    unwrapped = model.unwrapped().module
    pretrained = {prefix: module for prefix, module in named_modules(unwrapped) if isinstance(module, PreTrainedModel)}
    by_module: dict[str, dict[str, Weight]] = {}
    for weight in model.weights:
        if weight.name in names:
            path, _, attribute = weight.name.rpartition(".")
            by_module.setdefault(path, {})[attribute] = weight
    with torch.random.fork_rng(devices=[]), torch.no_grad(), without_zero_init():
        torch.default_generator.manual_seed(seed)
        for path, weights in by_module.items():
            enclosing = [prefix for prefix in pretrained if f"{path}.".startswith(prefix)]
            innermost = pretrained[max(enclosing, key=len)] if enclosing else None
            _initialise_module(unwrapped.get_submodule(path), weights, innermost)


def _initialise_module(module: nn.Module, weights: Mapping[str, Weight], parent: PreTrainedModel | None) -> None:
    """Initialise whole tensors in a module of the unwrapped copy, and copy this rank's shards into the live `weights`.

    `weights` go by their attribute in `module`. `parent` is the transformers model that the module is a part of.
    """
    is_autotp_layer = type(module).__module__.startswith("deepspeed.")  # transformers would leave it at zero.
    if (parent is None or is_autotp_layer) and not hasattr(module, "reset_parameters"):
        name = next(iter(weights.values())).name
        raise UnsupportedSetupError(f"{name} is not in the files, and its module has no reset_parameters.")
    for attribute, weight in weights.items():
        whole = torch.zeros(weight.spec.shape, dtype=weight.spec.dtype, device="cpu")
        setattr(module, attribute, whole if weight.is_buffer else nn.Parameter(whole, requires_grad=False))
    _reset_parameters(module)
    if parent is not None:
        compat.init_weights(parent, module)
    for attribute, weight in weights.items():
        shard = weight.shard(MODEL)
        shard.write(shard.region, shard.part_of(getattr(module, attribute)))
        setattr(module, attribute, None)  # Frees the whole tensor before the next module's are made.


def _buffers_from_constructors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Build each transformers model inside `model` anew, without weights, and return its non-persistent buffers."""
    values = {}
    for prefix, pretrained in _outermost_pretrained(model):
        try:
            with init_empty_weights(include_buffers=False):
                fresh = type(pretrained)(pretrained.config)
        except TypeError:  # Its constructor needs more than a config.
            continue
        for name, _, _, buffer in unsaved_buffers_of(fresh):
            values[prefix + name] = buffer
    return values


def _buffers_from_reset_parameters(model: nn.Module, skip: Collection[str]) -> dict[str, torch.Tensor]:
    """Return the non-persistent meta buffers that their module's `reset_parameters` sets. This changes `model`."""
    values = {}
    for name, module, attribute, buffer in unsaved_buffers_of(model):
        if name in skip or not buffer.is_meta or not buffer.is_floating_point():
            continue
        # Any NaN that is left afterwards shows that `reset_parameters` does not set the buffer.
        setattr(module, attribute, torch.full(buffer.shape, torch.nan, dtype=buffer.dtype))
        _reset_parameters(module)
        value = getattr(module, attribute)
        if not value.isnan().any():
            values[name] = value
    return values


def _reset_parameters(module: nn.Module) -> None:
    if reset := getattr(module, "reset_parameters", None):
        reset()


def _outermost_pretrained(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, PreTrainedModel]]:
    """Yield each transformers model that is not inside another, with the prefix of its tensors' names."""
    if isinstance(module, PreTrainedModel):
        yield prefix, module
        return
    for name, child in module.named_children():
        yield from _outermost_pretrained(child, f"{prefix}{name}.")
