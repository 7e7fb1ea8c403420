"""Finds out what a conversion of tensors does, by running it on meta tensors and recording the inputs of each result.

That leaves names and layouts to transformers and PEFT, so no table of architectures is kept here.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import TensorSpec

_Convert = Callable[[], Mapping[str, torch.Tensor]]


class Provenance(NamedTuple):
    """Where one result of a conversion comes from."""

    spec: TensorSpec
    sources: frozenset[str]
    """The names of the inputs that it depends on."""
    region: Region | None
    """If it is an unchanged, contiguous part of its only input, that part. `None` if it has to be computed."""


def trace(convert: _Convert, inputs: Mapping[str, torch.Tensor]) -> dict[str, Provenance]:
    """Run `convert`, and return the provenance of each tensor that it returns.

    `convert` must take its tensors from `inputs`, which are on the meta device and share no storage.
    """
    try:
        return _trace(convert, inputs, skip_copies=True)
    except RuntimeError:  # Some step, such as `view`, relied on a copy having made its input contiguous.
        return _trace(convert, inputs, skip_copies=False)


def group_by_shared_sources(provenances: Mapping[str, Provenance]) -> list[dict[str, Provenance]]:
    """Split results into the smallest groups that have no source in common, each where its first result stood."""
    groups: dict[int, dict[str, Provenance]] = {}
    group_of_source: dict[str, int] = {}
    for position, (name, provenance) in enumerate(provenances.items()):
        # Sorted, because a set of strings has another order in each process, and all ranks must plan the same files.
        linked = sorted({group_of_source[source] for source in provenance.sources if source in group_of_source})
        group_id = linked[0] if linked else position
        joining: dict[str, Provenance] = {}
        for other_id in linked[1:]:
            joining |= groups.pop(other_id)
        joining[name] = provenance
        groups.setdefault(group_id, {}).update(joining)
        group_of_source |= {source: group_id for member in joining.values() for source in member.sources}
    return list(groups.values())


def _trace(convert: _Convert, inputs: Mapping[str, torch.Tensor], *, skip_copies: bool) -> dict[str, Provenance]:
    input_dtypes = {tensor.untyped_storage(): tensor.dtype for tensor in inputs.values()}
    tracker = _SourceTracker(inputs, skip_copies=skip_copies)
    with torch.no_grad(), tracker:
        results = convert()
    provenances = {}
    for name, tensor in results.items():
        storage = tensor.untyped_storage()
        region = None
        if input_dtypes.get(storage) == tensor.dtype and tensor.is_contiguous():
            region = Region.at(int(tensor.storage_offset()), tensor.numel())
        provenances[name] = Provenance(TensorSpec.of(tensor), tracker.sources_of(storage), region)
    return provenances


class _SourceTracker(TorchFunctionMode):
    """Records, for each storage that a torch function creates, the inputs that it was computed from.

    With `skip_copies`, `contiguous` and `clone` return their argument, so that a copied slice is still a view.
    """

    def __init__(self, inputs: Mapping[str, torch.Tensor], *, skip_copies: bool) -> None:
        super().__init__()
        self._sources = {tensor.untyped_storage(): frozenset([name]) for name, tensor in inputs.items()}
        self._skip_copies = skip_copies

    def sources_of(self, storage: torch.UntypedStorage) -> frozenset[str]:
        return self._sources.get(storage, frozenset())

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._skip_copies and func in (torch.Tensor.contiguous, torch.Tensor.clone):
            return args[0]
        result = func(*args, **(kwargs or {}))
        created = [storage for storage in _storages_in(result) if storage not in self._sources]
        if created:
            sources = frozenset(name for storage in _storages_in((args, kwargs)) for name in self.sources_of(storage))
            self._sources.update(dict.fromkeys(created, sources))
        return result


def _storages_in(value: object) -> Iterator[torch.UntypedStorage]:
    """Yield the storage of each tensor in a nest of lists, tuples and dicts."""
    if isinstance(value, torch.Tensor):
        yield value.untyped_storage()
    elif isinstance(value, dict):
        yield from _storages_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _storages_in(part)
