"""`save_model`: a whole model in the Hub's layout, however the live one is sharded."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel, Trainer

from trainer_fsdp_fix.backends.modules import unwrap
from trainer_fsdp_fix.checkpoint.lifecycle.stale_files import saving_in_place
from trainer_fsdp_fix.checkpoint.save.model_only import exporting
from trainer_fsdp_fix.checkpoint.save.pending import Draft
from trainer_fsdp_fix.checkpoint.save.writes import SliceEntry, TensorFile
from trainer_fsdp_fix.checkpoint.state.master_weights import view_to_publish
from trainer_fsdp_fix.checkpoint.state.model_weights import model_contents
from trainer_fsdp_fix.config import parse_dtype
from trainer_fsdp_fix.distributed.events import announce, await_announcement, next_event, withdraw
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.formats.filenames import MANIFEST
from trainer_fsdp_fix.hf.patches.scoped import replaced
from trainer_fsdp_fix.hf.patches.transformers_model import writing_here
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.hf.weights.hub_files import ModelFiles
from trainer_fsdp_fix.hf.weights.live_model import LiveModel, exported_spec
from trainer_fsdp_fix.hf.weights.non_adapter import with_non_adapter_file
from trainer_fsdp_fix.messages import listing
from trainer_fsdp_fix.sharding.names import MODEL, plain_name
from trainer_fsdp_fix.sharding.shard import TensorKey
from trainer_fsdp_fix.storage import folders

_WHOLE = "whole.safetensors"


def save_model(context: TrainerContext, folder: Path) -> None:
    """A collective if the model is sharded. If not, the ranks that write need no other, and the rest wait."""
    if folders.step_of(folder.name) is not None:
        context.saver.wait_locally()
    dtype = parse_dtype(context.config.export_dtype)
    model, args = context.model_to_export(dtype), context.trainer.args
    if model.backend.has_masters:
        with context.ranks.together("save the model with save_model"):
            model = LiveModel(view_to_publish(model.backend, context.ranks))
    if model.backend.sharded or context.draft:
        write_model(context, model, folder, dtype)
        return
    event = next_event(f"save_model at step {context.trainer.state.global_step}", context.ranks)
    if not args.should_save:
        writer = args.process_index - args.local_process_index if args.save_on_each_node else 0
        await_announcement(writer, event, context.config.timeout)
        return
    withdraw(event)
    try:
        write_model(context, model, folder, dtype)
    except Exception as error:
        announce(event, str(error) or repr(error))
        raise
    announce(event)


def write_model(context: TrainerContext, model: LiveModel, folder: Path, dtype: torch.dtype | None) -> None:
    """A collective if the model is sharded."""
    if not (model.backend.sharded or context.trainer.args.should_save):
        return
    ranks = context.ranks if model.backend.sharded else Ranks()
    with ranks.together("save the model with save_model"):
        model_files = model_files_of(context, model, ranks, dtype=dtype, hub=True)
        is_checkpoint = any(ranks.gather("into a checkpoint", (folder / MANIFEST).exists()))
    export = functools.partial(exporting, folder, ranks, everywhere=context.trainer.args.save_on_each_node)
    if model_files.streamable:
        with export() as draft:
            _write_tensors(model, model_files, draft)
            write_description(context, model, model_files, draft, dtype)
        return
    if is_checkpoint:  # Its manifest must get a say before anything is overwritten.
        with export() as draft:
            _write_through_save(context, model, draft.folder, dtype, ranks)
    else:
        with saving_in_place(folder) if context.trainer.args.should_save else contextlib.nullcontext():
            _write_through_save(context, model, folder, dtype, ranks)
    adapters = context.files_cache.of(model, ranks, dtype=dtype, hub=True).by_other_means()
    if (rest := with_non_adapter_file(adapters, model, MODEL, ranks, dtype)).files:
        with export() as draft:
            _write_tensors(model, rest, draft)


def model_files_of(
    context: TrainerContext, model: LiveModel, ranks: Ranks, *, dtype: torch.dtype | None = None, hub: bool = False
) -> ModelFiles:
    """A collective. The script's own `_save` must do the writing, if it has one."""
    model_files = with_non_adapter_file(
        context.files_cache.of(model, ranks, dtype=dtype, hub=hub), model, MODEL, ranks, dtype
    )
    wants_pickles = not getattr(context.trainer.args, "save_safetensors", True)
    return (
        model_files.by_other_means()
        if context.overrides("_save") or wants_pickles or not model_files.streamable
        else model_files
    )


def write_description(
    context: TrainerContext, model: LiveModel, model_files: ModelFiles, draft: Draft, dtype: torch.dtype | None = None
) -> None:
    """All that stock `_save` writes except the weights: config, tokenizer, arguments, remote code."""
    model_files.write_metadata(draft, model, dtype, functools.partial(upstream_save, context))


def save_on_one_rank(context: TrainerContext, folder: Path, state_dict: Mapping[str, Any] | None) -> None:
    """`Trainer._save`, which is no collective and so cannot put shards together."""
    trainer, model = context.trainer, context.model_to_export()
    if not trainer.args.should_save:
        return
    if state_dict is None and not model.backend.sharded:
        upstream_save(context, trainer.model, folder, None)
        return
    shapes = {name: weight.spec.shape for weight in model.weights for name in weight.names}
    shards = [
        name
        for name, value in (state_dict or {}).items()
        if isinstance(value, torch.Tensor) and model.backend.sharded and _is_shard(name, value, shapes)
    ]
    if state_dict is None or shards:
        given = f"shards of {listing(shards, 3)}" if shards else "no state dict"
        raise CheckpointError(
            f"_save was given {given}, and one rank cannot put a sharded model together. Nothing was written. "
            "Call trainer.save_model(folder) on every rank instead."
        )
    upstream_save(context, model.unwrapped()[0] if model.backend.sharded else trainer.model, folder, dict(state_dict))


def _write_tensors(model: LiveModel, model_files: ModelFiles, draft: Draft) -> None:
    names = {name for file in model_files.files for name in file.sources}
    weights = [weight for weight in model.weights if weight.name in names]
    draft.write_tensors(model_contents(MODEL, weights, model_files.files, draft.ranks.rank, resumable=False))


def _write_through_save(
    context: TrainerContext, model: LiveModel, folder: Path, dtype: torch.dtype | None, ranks: Ranks
) -> None:
    """`_save` wants a whole model. It gets one that is mapped from a temporary file, so no rank has to hold it."""
    trainer = context.trainer
    if not model.backend.sharded and dtype is None:
        trainer._save(str(folder))
        return
    with _assembled(model, folder, dtype, ranks, everywhere=trainer.args.save_on_each_node) as path:
        if trainer.args.should_save:
            unwrapped, tensors = model.unwrapped(dtype, safetensors.torch.load_file(path))
            state_dict = {name: tensor.detach() for name, tensor in tensors.items()}
            with replaced(trainer, "model", unwrapped):
                trainer._save(str(folder), state_dict=state_dict)


@contextlib.contextmanager
def _assembled(
    model: LiveModel, folder: Path, dtype: torch.dtype | None, ranks: Ranks, *, everywhere: bool
) -> Iterator[Path]:
    entries = [
        SliceEntry.whole(weight.name, exported_spec(weight, dtype), TensorKey(MODEL, weight.name))
        for weight in model.weights
    ]
    contents = model_contents(MODEL, model.weights, [TensorFile.of(_WHOLE, entries)], ranks.rank, resumable=False)
    scratch = folders.hidden(folder, folders.Purpose.SCRATCH, ranks.broadcast("assembly id", folders.new_id()))
    try:
        with exporting(scratch / "model", ranks, everywhere=everywhere) as draft:
            draft.write_tensors(contents)
        with ranks.together("save the model with save_model"):
            yield scratch / "model" / _WHOLE
    finally:
        folders.remove(scratch)
    ranks.barrier("assembly removed")


def upstream_save(context: TrainerContext, module: nn.Module, folder: Path, state_dict: dict[str, Any] | None) -> None:
    """Run stock's `_save` on another module than the trainer's own."""
    inner = unwrap(module)
    here = writing_here(inner) if isinstance(inner, PreTrainedModel) else contextlib.nullcontext()
    with replaced(context.trainer, "model", module), here, context.redirect.suspended():
        Trainer._save(context.trainer, os.fspath(folder), state_dict)


def _is_shard(name: str, tensor: torch.Tensor, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    if isinstance(tensor, DTensor) or type(tensor).__name__ == "ShardedTensor" or name.endswith("_flat_param"):
        return True
    name = plain_name(name)
    return name in shapes and tuple(tensor.shape) != shapes[name]
