"""Values for the tensors that no file holds: buffers that are never saved, and weights that are new."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import PreTrainedModel

from trainer_fsdp_fix.backends.modules import named_modules, unsaved_buffers_of
from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.hf.patches.transformers_model import without_zero_init
from trainer_fsdp_fix.hf.weights import conversion_rules
from trainer_fsdp_fix.hf.weights.live_model import LiveModel
from trainer_fsdp_fix.messages import listing


def unsaved_buffers(model: LiveModel) -> dict[str, torch.Tensor]:
    """Rotary frequencies, masks and the like, by name, as a constructor makes them. Changes nothing."""
    live = {name: buffer for name, _, _, buffer in unsaved_buffers_of(model.module)}
    made: dict[str, torch.Tensor] = {}
    if not live:
        return made
    unwrapped = model.unwrapped()[0]
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), without_zero_init():
        for prefix, module in _outermost_pretrained(unwrapped):
            try:
                with init_empty_weights(include_buffers=False):
                    fresh = type(module)(module.config)
            except TypeError:  # Its constructor needs more than a config.
                continue
            made |= {prefix + name: buffer for name, _, _, buffer in unsaved_buffers_of(fresh)}
        for name, module, attribute, buffer in unsaved_buffers_of(unwrapped):
            if buffer.is_meta and name not in made and buffer.is_floating_point():
                setattr(module, attribute, torch.full(buffer.shape, torch.nan, dtype=buffer.dtype))
                getattr(module, "reset_parameters", lambda: None)()
                made |= {} if getattr(module, attribute).isnan().any() else {name: getattr(module, attribute)}
    if lost := [name for name, buffer in live.items() if buffer.is_meta and name not in made]:
        raise UnsupportedSetupError(
            f"{listing(lost)} is on the meta device, and no file holds such a buffer. Build the model under "
            "accelerate.init_empty_weights(), which leaves buffers real, or set it in its module's reset_parameters."
        )
    return made


def set_buffers(model: LiveModel, values: Mapping[str, torch.Tensor]) -> None:
    for name, module, attribute, buffer in unsaved_buffers_of(model.module):
        if name in values:
            setattr(module, attribute, values[name].to(buffer.device))


def initialise(model: LiveModel, names: Collection[str], seed: int) -> None:
    """Each rank makes the same whole tensors, one module at a time, and keeps its part."""
    unwrapped = model.unwrapped()[0]
    parents = {prefix: module for prefix, module in named_modules(unwrapped) if isinstance(module, PreTrainedModel)}
    by_module: dict[str, list[Any]] = {}
    for weight in model.weights:
        if weight.name in names:
            by_module.setdefault(weight.name[: weight.name.rfind(".") + 1], []).append(weight)
    with torch.random.fork_rng(devices=[]), torch.no_grad(), without_zero_init():
        torch.default_generator.manual_seed(seed)
        for prefix, weights in by_module.items():
            module = unwrapped.get_submodule(prefix[:-1])
            for weight in weights:
                blank = torch.zeros(weight.spec.shape, dtype=weight.spec.dtype, device="cpu")
                setattr(
                    module, weight.name.removeprefix(prefix), blank if weight.is_buffer else nn.Parameter(blank, False)
                )
            parent = max((name for name in parents if prefix.startswith(name)), key=len, default=None)
            if parent is None and not hasattr(module, "reset_parameters"):
                raise UnsupportedSetupError(
                    f"{weights[0].name} is not in the files, and its module has no reset_parameters."
                )
            getattr(module, "reset_parameters", lambda: None)()
            if parent is not None:
                conversion_rules.initialise(parents[parent], module)
            for weight in weights:
                shard, attribute = weight.shard("model"), weight.name.removeprefix(prefix)
                shard.write(shard.region, shard.part_of(getattr(module, attribute)))
                setattr(module, attribute, None)


def _outermost_pretrained(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(module, PreTrainedModel):
        yield prefix, module
        return
    for name, child in module.named_children():
        yield from _outermost_pretrained(child, f"{prefix}{name}.")
