"""Finds the stored values of each tensor of the trained model, and checks that they are those that the run had."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from trainer_fsdp_fix.backends.base import Weight
from trainer_fsdp_fix.backends.replicated import ReplicatedBackend
from trainer_fsdp_fix.checkpoint.load.comparison import have_same_values
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.formats.filenames import base_fingerprints
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.hf.weights import conversion_rules
from trainer_fsdp_fix.messages import listing, progress
from trainer_fsdp_fix.sharding.names import MODEL
from trainer_fsdp_fix.tools.merge_lora.adapter import Adapter, short_name
from trainer_fsdp_fix.tools.merge_lora.base import Base


def find_values(
    model: Any, needed: Collection[str], adapter: Adapter, base: Base, in_base: Mapping[torch.Tensor, StoredTensor]
) -> dict[str, StoredTensor]:
    """Return the stored values for the tensors of a model, under each of their names. The checkpoint's come first.

    Args:
        model: The meta model with the adapter.
        needed: The names of the tensors that the merged model is made of. One that `from_pretrained` can do without
            is left out if it is stored nowhere.
        in_base: The base's values for those of the meta tensors that it has.

    Raises:
        CheckpointError: If a tensor is missing, left over or misshapen, or differs from its fingerprint.
    """
    tensors, weights = model.state_dict(keep_vars=True), ReplicatedBackend(model).weights()
    values: dict[str, StoredTensor] = {}
    unused, used, from_base = dict(adapter.tensors), [], []
    for weight in weights:
        names = dict.fromkeys(short_name(name, adapter.name) for name in weight.names)
        in_checkpoint = [unused.pop(name) for name in names if name in unused]
        if not any(name in needed for name in weight.names):
            continue
        used.append(weight)
        if in_checkpoint:
            _check_tied(weight, in_checkpoint, base)
            values |= dict.fromkeys(weight.names, in_checkpoint[0])
        elif tensors[weight.name] in in_base:
            values |= dict.fromkeys(weight.names, in_base[tensors[weight.name]])
            from_base.append(weight)
    _check_complete(model, used, values, list(unused), base)
    _check_fingerprints(weights, from_base, values, adapter, base)
    return values


def _check_tied(weight: Weight, stored: Sequence[StoredTensor], base: Base) -> None:
    """Raise if the checkpoint has different values for the names of one tied weight."""
    if not all(have_same_values(base.reader, stored[0], other) for other in stored[1:]):
        raise CheckpointError(
            f"{listing(weight.names)} are tied in {base.name}, and differ in the checkpoint. "
            "Give --base the model that was trained, with tie_word_embeddings as in the run."
        )


def _check_complete(
    model: Any, weights: Sequence[Weight], values: Mapping[str, StoredTensor], unused: list[str], base: Base
) -> None:
    """Raise unless each weight has values of its shape, and each tensor of the checkpoint has a place."""
    missing = [weight.name for weight in weights if weight.name not in values]
    buffers = dict(model.named_buffers())  # A checkpoint may hold one that the model computes.
    problems = [f"the model has no {name}" for name in unused if name not in buffers]
    for weight in weights:
        spec = values[weight.name].spec if weight.name in values else weight.spec
        if spec.shape != weight.spec.shape:
            problems.append(f"{weight.name} is {list(spec.shape)} in the files, not {list(weight.spec.shape)}")
        elif not weight.is_buffer and spec.dtype.itemsize == 1:
            problems.append(f"{weight.name} is quantised")
    if problems:
        raise CheckpointError(
            f"the checkpoint does not fit {base.name} as a {type(model).__name__}: {listing(problems, 4, '; ')}. "
            "Give --base the model that was trained, and use the versions of transformers and peft that trained it."
        )
    optional = conversion_rules.without_ignored(model, [], missing).optional
    if missing := [name for name in missing if name not in optional or ".lora_" in name]:
        raise CheckpointError(
            f"neither the checkpoint nor {base.name} has {listing(missing, 4)}. Give --base the model as the script "
            "built it, saved with save_pretrained. In future runs, list new layers in modules_to_save."
        )


def _check_fingerprints(
    weights: Sequence[Weight],
    from_base: Sequence[Weight],
    values: Mapping[str, StoredTensor],
    adapter: Adapter,
    base: Base,
) -> None:
    """Raise unless the frozen weights are those that the checkpoint has fingerprints of, if it has any."""
    fingerprints = adapter.fingerprints
    if fingerprints is None:
        return
    by_name = {short_name(name, adapter.name): weight for weight in weights for name in weight.names}
    recorded = {name: by_name.get(short_name(name, adapter.name)) for name in fingerprints.names}
    differing = [short_name(name, adapter.name) for name, weight in recorded.items() if weight is None]
    to_read = {name: weight.name for name, weight in recorded.items() if weight and weight.name in values}
    with progress(f"Checking {base.name}", sum(values[name].spec.nbytes for name in to_read.values())) as advance:
        for recorded_name, name in to_read.items():
            if not fingerprints.matches(recorded_name, base.reader.read_whole(values[name])):
                differing.append(name)
            advance(values[name].spec.nbytes)
    # A parameter without a fingerprint was not in the run's model, or was quantised there.
    checked = set(to_read.values())
    differing += [weight.name for weight in from_base if not weight.is_buffer and weight.name not in checked]
    if differing:
        raise CheckpointError(
            f"the adapter was trained on other frozen weights than {base.name} has: "
            f"{listing(name.replace('.base_layer', '') for name in differing)}. Give --base the model as the script "
            "built it. If the run quantised that model, or to merge into this one all the same, delete "
            f"{base_fingerprints(MODEL)} from the checkpoint and run trainer-fsdp-fix verify --accept-edits. "
            "The result then differs from the trained model."
        )
