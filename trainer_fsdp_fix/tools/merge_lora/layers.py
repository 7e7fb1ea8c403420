"""Has PEFT put an adapter on a meta model, and describes each weight of the merged model as a computation.

The arithmetic is PEFT's: to compute a weight, a copy of its layer is given data and merges itself.
"""

import copy
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.formats.stored_tensor import LoadTransform, StoredTensor
from trainer_fsdp_fix.messages import listing
from trainer_fsdp_fix.sharding.shard import TensorSpec
from trainer_fsdp_fix.tools.merge_lora.adapter import KEEP_THE_ADAPTER, Adapter, lora_config

# PEFT's layers whose merge is known to change only the weight and bias of the module, or the one targeted parameter.
_MERGEABLE = {"Linear", "Embedding", "Conv1d", "Conv2d", "Conv3d", "ParamWrapper", "TrainableTokensLayer"}


class Recipe(NamedTuple):
    """How one weight of the merged model is made. Weights with the same recipe have the same values."""

    start: str
    """The first name, in the model with the adapter, of the tensor that the forward pass uses."""
    layer: str | None
    """The path of PEFT's layer that changes that tensor, if any."""


def add_adapter(model: Any, adapter: Adapter) -> dict[str, Recipe]:
    """Put the adapter's layers into a meta model, and return the recipe for each name that the model had before.

    Raises:
        CheckpointError: If the adapter does not fit the model, or has a layer that cannot be merged.
    """
    import peft
    from peft.tuners.tuners_utils import BaseTunerLayer

    names = list(model.state_dict())
    try:
        with torch.device("meta"), torch.no_grad():
            peft.inject_adapter_in_model(lora_config(adapter), model, adapter.name)
    except (ValueError, TypeError) as error:
        raise CheckpointError(
            f"PEFT cannot put the adapter on a {type(model).__name__}: {error} Give --base the model that was trained."
        ) from error
    paths = {module: path for path, module in model.named_modules() if isinstance(module, BaseTunerLayer)}
    for layer, path in paths.items():
        _check_mergeable(layer, path)
    first_names: dict[torch.Tensor, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first_names.setdefault(tensor, name)
    recipes, reached = {}, set()
    for name in names:
        tensor, layers = _follow(model, name, adapter.name)
        if tensor not in first_names or len(layers) > 1:
            raise CheckpointError(f"the adapter changes {name} in a way that cannot be merged. {KEEP_THE_ADAPTER}")
        reached.update(layers)
        recipes[name] = Recipe(first_names[tensor], paths[_tied_to(layers[0])] if layers else None)
    # A module in modules_to_save keeps its original, which no forward pass uses.
    if left := [path for layer, path in paths.items() if layer not in reached and ".original_module" not in path]:
        raise CheckpointError(f"{listing(left, 4)} has no plain weight to merge into. {KEEP_THE_ADAPTER}")
    return recipes


def inputs_of(model: Any, recipe: Recipe) -> dict[str, torch.Tensor]:
    """Return the meta tensors that a weight is made of, by their names in the model with the adapter."""
    if recipe.layer is None:
        return {recipe.start: _tensor_at(model, recipe.start)}
    layer = model.get_submodule(recipe.layer)
    changed = _changed_by(layer)
    return {
        f"{recipe.layer}.{name}": tensor
        for name, tensor in layer.state_dict(keep_vars=True).items()
        if not name.startswith("base_layer.") or tensor in changed
    }


def computed(model: Any, recipe: Recipe, stored: Mapping[str, StoredTensor], dtype: torch.dtype) -> StoredTensor:
    """Return a weight as a tensor that is read, and merged if need be, when the writer asks for it.

    `stored` has the values for the names in `model`. A merged weight gets the type `dtype`.
    """
    if recipe.layer is None:
        return stored[recipe.start]
    inputs, start = inputs_of(model, recipe), _tensor_at(model, recipe.start)
    result = next(name for name, tensor in inputs.items() if tensor is start)
    merge = functools.partial(_merge, model, recipe.layer, result, dtype)
    return StoredTensor(
        TensorSpec(dtype, tuple(start.shape)), (), LoadTransform({name: stored[name] for name in inputs}, merge)
    )


def _merge(model: Any, path: str, result: str, dtype: torch.dtype, values: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Merge a copy of the layer at `path`, and return its tensor named `result`. It may overwrite `values`."""
    layer = copy.deepcopy(model.get_submodule(path))
    # In fp32 at least, so that a 16-bit weight is rounded once.
    wide = {name.removeprefix(f"{path}."): value.to(_widened(value.dtype)) for name, value in values.items()}
    layer.load_state_dict(wide, strict=False, assign=True)
    try:
        with torch.no_grad():
            layer.merge()
    except (RuntimeError, ValueError, IndexError) as error:
        raise CheckpointError(f"PEFT cannot merge {path}: {error}. {KEEP_THE_ADAPTER}") from error
    merged: torch.Tensor = layer.get_parameter(result.removeprefix(f"{path}.")).detach().to(dtype)
    if not all(extreme.isfinite() for extreme in merged.aminmax()):
        raise CheckpointError(
            f"merging {path} gives values that are not finite in {dtype}. If training diverged, use an earlier "
            "checkpoint. Otherwise choose a wider --dtype."
        )
    return merged


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _follow(model: Any, name: str, adapter: str) -> tuple[torch.Tensor | None, list[Any]]:
    """Return the tensor that a forward pass uses in place of the weight `name`, and PEFT's layers that change it."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

    *path, attribute = name.split(".")
    module, layers = model, []
    for child in path:
        module = module.get_submodule(child)
        while isinstance(module, ModulesToSaveWrapper | TrainableTokensWrapper | BaseTunerLayer):
            if isinstance(module, ModulesToSaveWrapper):
                module = module.modules_to_save[adapter]
            elif isinstance(module, TrainableTokensWrapper):
                module = module.token_adapter
            else:
                layers.append(module)
                module = module.base_layer  # type: ignore[attr-defined]
    tensor = getattr(module, attribute, None)
    return tensor, [layer for layer in layers if tensor in _changed_by(layer)]


def _changed_by(layer: Any) -> set[torch.Tensor]:
    """Return the base model's tensors that merging a layer changes."""
    module = layer.get_base_layer()
    if hasattr(layer, "parameter_name"):  # It comes from `target_parameters`.
        return {getattr(module, layer.parameter_name)}
    return {module.weight, module.bias} if _has_lora_bias(layer) else {module.weight}


def _has_lora_bias(layer: Any) -> bool:
    return any(linear.bias is not None for linear in getattr(layer, "lora_B", {}).values())


def _tied_to(layer: Any) -> Any:
    """Return the layer of trainable tokens whose weight and changes `layer` shares, or else `layer` itself."""
    other = getattr(layer, "tied_adapter", None)
    return other if isinstance(other, nn.Module) and _changed_by(other) == _changed_by(layer) else layer


def _tensor_at(model: Any, name: str) -> torch.Tensor:
    path, _, attribute = name.rpartition(".")
    return getattr(model.get_submodule(path), attribute)


def _check_mergeable(layer: Any, path: str) -> None:
    module = layer.get_base_layer()
    if type(layer).__name__ not in _MERGEABLE:
        cause = f"it is a {type(module).__name__}"
    elif getattr(module, "groups", 1) > 1:
        cause = "it is a grouped convolution"
    elif _has_lora_bias(layer) and (hasattr(layer, "parameter_name") or getattr(module, "bias", None) is None):
        cause = "the adapter has lora_bias, and the base model has no bias there to add it to"
    else:
        return
    raise CheckpointError(f"{path} cannot be merged: {cause}. {KEEP_THE_ADAPTER}")
