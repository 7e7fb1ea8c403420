"""Finds out what a conversion of tensors does, by running it on meta tensors and watching where each result comes from.

So transformers and PEFT decide names and layouts, and no table of architectures is kept here.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import TensorSpec


class Provenance(NamedTuple):
    """The inputs that a result depends on. If it is just a part of its only input, `region` says which."""

    spec: TensorSpec
    sources: frozenset[str]
    region: Region | None


def trace(
    convert: Callable[[], Mapping[str, torch.Tensor]], inputs: Mapping[str, torch.Tensor]
) -> dict[str, Provenance]:
    """`convert` must take its tensors from `inputs`, which are distinct and on the meta device."""
    try:
        return _trace(convert, inputs, skip_copies=True)
    except RuntimeError:  # Some step relied on a copy having made its input contiguous.
        return _trace(convert, inputs, skip_copies=False)


def connected(provenances: Mapping[str, Provenance]) -> list[dict[str, Provenance]]:
    """The results in the smallest groups that share no source, in their order."""
    groups: list[dict[str, Provenance]] = []
    group_of: dict[str, dict[str, Provenance]] = {}
    for name, provenance in provenances.items():
        found = list(
            {id(group_of[source]): group_of[source] for source in provenance.sources if source in group_of}.values()
        )
        if not found:
            groups.append({})
        group = found[0] if found else groups[-1]
        for other in found[1:]:
            group.update(other)
            group_of.update({source: group for moved in other.values() for source in moved.sources})
            other.clear()
        group[name] = provenance
        group_of.update(dict.fromkeys(provenance.sources, group))
    return [group for group in groups if group]


def _trace(
    convert: Callable[[], Mapping[str, torch.Tensor]], inputs: Mapping[str, torch.Tensor], *, skip_copies: bool
) -> dict[str, Provenance]:
    originals = {tensor.untyped_storage(): tensor for tensor in inputs.values()}
    watcher = _Watcher({tensor.untyped_storage(): frozenset([name]) for name, tensor in inputs.items()}, skip_copies)
    with torch.no_grad(), watcher:
        results = convert()
    provenances = {}
    for name, tensor in results.items():
        storage = tensor.untyped_storage()
        is_range = storage in originals and tensor.is_contiguous() and tensor.dtype == originals[storage].dtype
        region = Region.at(int(tensor.storage_offset()), tensor.numel()) if is_range else None
        provenances[name] = Provenance(TensorSpec.of(tensor), watcher.sources.get(storage, frozenset()), region)
    return provenances


class _Watcher(TorchFunctionMode):
    def __init__(self, sources: dict[Any, frozenset[str]], skip_copies: bool) -> None:
        super().__init__()
        self.sources, self._skip_copies = sources, skip_copies

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._skip_copies and func in (torch.Tensor.contiguous, torch.Tensor.clone):
            return args[0]
        result = func(*args, **(kwargs or {}))
        if made := [storage for storage in _storages(result) if storage not in self.sources]:
            used = frozenset[str]().union(*(self.sources.get(storage, ()) for storage in _storages((args, kwargs))))
            self.sources.update(dict.fromkeys(made, used))
        return result


def _storages(value: object) -> list[Any]:
    if isinstance(value, torch.Tensor):
        return [value.untyped_storage()]
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [storage for part in parts for storage in _storages(part)]
