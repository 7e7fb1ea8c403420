"""Supports a subclass whose `_load_*` overrides never call `super()`, and so cannot load into a sharded model.

Such a loader runs on a whole copy of the model in host memory. Every rank must call each function.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import xxhash

from trainer_fsdp_fix.backends.base import Weight
from trainer_fsdp_fix.backends.modules import named_tensors
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.formats.filenames import MANIFEST
from trainer_fsdp_fix.hf.patches.transformers_model import without_zero_init
from trainer_fsdp_fix.hf.trainer import best_model, override_source
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.hf.trainer.save_model import showing_whole
from trainer_fsdp_fix.sharding.names import MODEL
from trainer_fsdp_fix.sharding.tensors import as_bytes


class OwnLoaders:
    """Tracks whether the script's `_load_*` overrides call ours, and completes the load for those that do not."""

    def __init__(self, context: TrainerContext) -> None:
        self._context = context
        self._reached: set[str] = set()
        self._whole: contextlib.ExitStack | None = None
        self._is_loading = False

    def note_reached(self, method: str) -> None:
        """Note that our version of a loader has been called. From here on the script sees the live model again."""
        self._reached.add(method)
        if self._whole:
            self._whole.close()
            self._whole = None

    @contextlib.contextmanager
    def followed_by(self, method: str, ours: Callable[[], None]) -> Iterator[None]:
        """Surround the script's version of a loader, and call `ours` afterwards unless that has done so."""
        self._reached.discard(method)
        yield
        if method not in self._reached:
            ours()

    def load_model(self, method: str, theirs: Callable[[], None], folder: Path, subject: str) -> None:
        """Run the script's version of `method`, which loads the weights in `folder`. Messages call those `subject`.

        If it bypasses ours, the exact weights are loaded first, since it may only log a failure of its own.
        """
        context = self._context
        if not (self._bypasses_our_loader(method, folder) and best_model.load_weights_from(context, folder, subject)):
            theirs()
            return
        self._is_loading = True
        try:
            if context.model_to_export().backend.sharded:
                self._load_through_whole(theirs, folder)
            else:
                theirs()
        finally:
            self._is_loading, self._whole = False, None

    def _bypasses_our_loader(self, method: str, folder: Path) -> bool:
        user_class = self._context.user_class
        if self._is_loading or override_source.calls_super(user_class, method):
            return False
        if not override_source.may_read(user_class, method, "best_model_checkpoint"):
            return False
        if method != "_load_best_model" and not self._context.model_to_export().backend.sharded:
            return False  # It works as it is, and a resume loads the exact weights afterwards.
        self._context.manager.wait()
        return any(self._context.ranks.gather("is ours", (folder / MANIFEST).exists()))

    def _load_through_whole(self, theirs: Callable[[], None], folder: Path) -> None:
        context, model = self._context, self._context.model()
        kept = model.to_keep(context.files_cache.of(model, context.ranks).sources)
        # Memory that nothing writes to, such as that of an adapter's base, is never really allocated.
        empty = {one.name: torch.empty(one.spec.shape, dtype=one.spec.dtype, device="cpu") for one in model.weights}
        with (
            context.ranks.together(f"load {folder.name} with the script's own loader"),
            contextlib.ExitStack() as stack,
        ):
            stack.enter_context(without_zero_init())
            tensors = stack.enter_context(showing_whole(context, model, None, empty, keeps_attributes=True))
            best_model.load_weights_from(context, folder)
            before = {weight.name: _digest(tensors[weight.name]) for weight in kept}
            self._whole = stack
            theirs()
            if self._whole is None:
                return
            assert context.trainer.model is not None
            loaded = {entry.name: entry.tensor for entry in named_tensors(context.trainer.model)}
        self._take_changes([weight for weight in kept if weight.name in loaded], loaded, before)

    def _take_changes(self, weights: list[Weight], loaded: dict[str, torch.Tensor], before: dict[str, bytes]) -> None:
        """Copy to the shards what the loader has made different from the checkpoint, such as averaged weights."""
        context = self._context
        with context.ranks.together("take the weights that the script has loaded"):
            after = {weight.name: _digest(loaded[weight.name]) for weight in weights}
            changed = {name: digest for name, digest in after.items() if digest != before[name]}
            if len(context.ranks.gather_distinct("loaded weights", changed)) > 1:
                raise CheckpointError("its loader gave the ranks different weights. Let every rank load the same.")
            for weight in (weight for weight in weights if weight.name in changed):
                if (shape := tuple(loaded[weight.name].shape)) != weight.spec.shape:
                    raise CheckpointError(f"its loader changed the shape of {weight.name} to {list(shape)}.")
                shard = weight.shard(MODEL)
                shard.write(shard.region, shard.part_of(loaded[weight.name].detach().contiguous()))
        if changed:
            context.model().backend.sync_compute_weights()


def call_loader(loader: Callable[..., None], folder: str, *args: Any, **kwargs: Any) -> None:
    """Call the script's `_load_from_checkpoint`. Stock also passes the model under FSDP, which it may not take."""
    try:
        inspect.signature(loader).bind(folder, *args, **kwargs)
    except TypeError:
        args, kwargs = (), {}
    loader(folder, *args, **kwargs)


def _digest(tensor: torch.Tensor) -> bytes:
    return xxhash.xxh3_128_digest(as_bytes(tensor.detach().cpu()).numpy().data)
