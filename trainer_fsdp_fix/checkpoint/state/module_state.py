"""The state of a model that may differ by rank: its buffers and its modules' extra state."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from trainer_fsdp_fix.backends.base import Backend, Weight
from trainer_fsdp_fix.backends.modules import named_modules
from trainer_fsdp_fix.checkpoint.load.opening import Checkpoint
from trainer_fsdp_fix.checkpoint.load.reader import Reader
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.formats import safe_pickle
from trainer_fsdp_fix.formats.external.base import map_nested
from trainer_fsdp_fix.formats.filenames import for_rank
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.formats.torch_save import Placeholder


def extra_states(backend: Backend) -> dict[str, Any]:
    """What the model's modules give from `get_extra_state`, by their prefixes."""
    return {prefix: module.get_extra_state() for prefix, module in _modules_with_extra_state(backend).items()}


def load_own_state(checkpoint: Checkpoint, item: str, backend: Backend, rank: int | None = None) -> None:
    """A collective: restore the buffers and extra state of `rank`. By default this one's, or 0's on other ranks."""
    if checkpoint.external:
        _load_foreign_extra_state(checkpoint, checkpoint.external.weights[item].extra_state, backend)
        return
    if rank is None:
        rank = checkpoint.ranks.rank if checkpoint.manifest.info.get("ranks") == checkpoint.ranks.size else 0
    path = _own_file(item, rank)
    checkpoint.fetch([path] if path in checkpoint.locations else [])
    if path not in checkpoint.locations:
        return
    own = safe_pickle.load(checkpoint.folder / path)
    for weight in backend.weights():
        if weight.name in own["buffers"]:
            weight.data.copy_(own["buffers"][weight.name])
    for prefix, module in _modules_with_extra_state(backend).items():
        if prefix in own["extra"]:
            module.set_extra_state(own["extra"][prefix])


def _load_foreign_extra_state(checkpoint: Checkpoint, saved: Mapping[str, Any], backend: Backend) -> None:
    reader = Reader(checkpoint, quiet=True)

    def materialise(value: Any, prefix: str) -> Any:
        if isinstance(value, StoredTensor):
            return reader.read_whole(value)
        if isinstance(value, Placeholder):
            raise CheckpointError(
                f"the extra state of {prefix[:-1] or 'the model'} holds a {value.name}, which cannot be read back "
                "safely. Load it once with stock Trainer or accelerate, and save it again with this package."
            )
        return map_nested(lambda item: materialise(item, prefix), value)

    for prefix, module in _modules_with_extra_state(backend).items():
        if prefix in saved:
            module.set_extra_state(materialise(saved[prefix], prefix))


def _own_file(item: str, rank: int) -> str:
    return for_rank(f"{item}_state/own-*.pt", rank)


def _modules_with_extra_state(backend: Backend) -> dict[str, nn.Module]:
    modules = named_modules(backend.model)
    return {name: module for name, module in modules if type(module).get_extra_state is not nn.Module.get_extra_state}


def _is_whole_buffer(weight: Weight) -> bool:
    return weight.is_buffer and weight.data.numel() == weight.spec.numel
