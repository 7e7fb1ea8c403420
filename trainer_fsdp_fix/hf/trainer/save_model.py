"""Implements `trainer.save_model`: writes a whole model in the Hub's layout, however the live one is sharded."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel, Trainer

from trainer_fsdp_fix import urls
from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.backends.held import is_held
from trainer_fsdp_fix.backends.modules import unwrap
from trainer_fsdp_fix.backends.whole_view import point_helpers_at, standing_in
from trainer_fsdp_fix.checkpoint.catalog.naming import step_of
from trainer_fsdp_fix.checkpoint.lifecycle.stale_files import saving_in_place
from trainer_fsdp_fix.checkpoint.save.model_only import saving_model
from trainer_fsdp_fix.checkpoint.save.pending import PendingSave
from trainer_fsdp_fix.checkpoint.save.writes import SliceEntry, TensorFile, TensorWrite
from trainer_fsdp_fix.checkpoint.state.master_weights import view_to_publish
from trainer_fsdp_fix.checkpoint.state.model_weights import shards_to_write
from trainer_fsdp_fix.config import parse_dtype
from trainer_fsdp_fix.distributed.events import announce, await_announcement, next_event, withdraw
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.formats.filenames import MANIFEST
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.patches.trainer_instance import showing_model, showing_unwrapped_model
from trainer_fsdp_fix.hf.patches.transformers_model import writing_here
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.hf.trainer.output_dir import is_temporary
from trainer_fsdp_fix.hf.weights import single_file_index
from trainer_fsdp_fix.hf.weights.hub_files import ModelFiles, rendered_metadata
from trainer_fsdp_fix.hf.weights.live_model import LiveModel, exported_spec
from trainer_fsdp_fix.hf.weights.non_adapter import with_non_adapter_file
from trainer_fsdp_fix.messages import listing, without_info_logs
from trainer_fsdp_fix.sharding.names import MODEL, plain_name
from trainer_fsdp_fix.sharding.shard import TensorKey
from trainer_fsdp_fix.storage import folders
from trainer_fsdp_fix.storage.activity import working_on

_WHOLE = "whole.safetensors"
_SAVING = "save the model with save_model"
_COPY_IT = "Copy it to the store afterwards, or use the setting remote: each checkpoint holds the model."


def save_model(context: TrainerContext, folder: Path, *, during_checkpoint: bool) -> None:
    """Save the model as `trainer.save_model` promises. If it is sharded, every rank must call it.

    Scripts often save an unsharded model on one rank only, so that takes no collective. Any other rank that calls this
    waits until the writer has finished. During a checkpoint, the commit does that waiting.
    """
    urls.refuse_as_folder(folder, "save_model's output_dir", _COPY_IT)
    if step_of(folder.name) is not None:
        context.manager.background.wait_locally()
    dtype = parse_dtype(context.config.export_dtype)
    model, args = context.model_to_export(dtype), context.trainer.args
    if model.backend.has_masters:
        with context.ranks.together(_SAVING):
            model = LiveModel(view_to_publish(model.backend, context.ranks))
    if model.backend.sharded or during_checkpoint:
        write_model(context, model, folder, dtype)
        if model.backend.kind.is_fsdp and not during_checkpoint:
            _add_index_if_expected(context, folder)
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
    """Write a model's public files, streamed or else through `_save`. If it is sharded, every rank must call it."""
    args = context.trainer.args
    if not (model.backend.sharded or args.should_save):
        return
    ranks = context.ranks if model.backend.sharded else Ranks()
    with ranks.together(_SAVING):
        model_files = model_files_of(context, model, ranks, dtype=dtype, hub=True)
        is_checkpoint = any(ranks.gather("into a checkpoint", (folder / MANIFEST).exists()))
    saving = functools.partial(saving_model, folder, ranks, on_every_disk=args.save_on_each_node)
    if model_files.streamable:
        with saving() as pending:
            _add_weight_files(pending, model, model_files.files)
            write_metadata(context, model, model_files, pending, dtype)
        return
    if is_checkpoint:  # The transaction refuses to overwrite tensors that a resume reads.
        with saving() as pending:
            _write_through_save(context, model, pending.folder, dtype, ranks)
    else:
        with saving_in_place(folder) if args.should_save else contextlib.nullcontext():
            _write_through_save(context, model, folder, dtype, ranks)
            if args.should_save:
                single_file_index.remove(folder)
    written = context.files_cache.of(model, ranks, dtype=dtype, hub=True).by_other_means()
    if non_adapter := with_non_adapter_file(written, model, MODEL, ranks, dtype).files:
        with saving() as pending:
            _add_weight_files(pending, model, non_adapter)


def model_files_of(
    context: TrainerContext, model: LiveModel, ranks: Ranks, *, dtype: torch.dtype | None = None, hub: bool = False
) -> ModelFiles:
    """Return the model's public files, unless a script's own `_save` writes them itself. Every rank must call it."""
    model_files = context.files_cache.of(model, ranks, dtype=dtype, hub=hub)
    model_files = with_non_adapter_file(model_files, model, MODEL, ranks, dtype)
    wants_pickles = not getattr(context.trainer.args, "save_safetensors", True)
    script_writes = context.overrides("_save") and (hub or not context.own_save.passes_weights_on)
    if script_writes or wants_pickles or not model_files.streamable:
        return model_files.by_other_means()
    return model_files


def write_metadata(
    context: TrainerContext,
    model: LiveModel,
    model_files: ModelFiles,
    pending: PendingSave,
    dtype: torch.dtype | None = None,
) -> None:
    """Write all that stock's `_save` writes except the weights: config, tokenizer, arguments and remote code."""
    model_files.write_metadata(pending, model, dtype, functools.partial(upstream_save, context))


def rendered_files(context: TrainerContext, model: LiveModel, home: Path) -> Mapping[str, bytes]:
    """Return what `write_metadata` would write for a checkpoint, apart from the index. Only rank 0 calls it.

    If those files have to be rendered anew, that happens in a temporary folder in `home`.
    """
    if (current := context.rendered.if_current(context.trainer, model)) is not None:
        return current
    with rendered_metadata(model, None, functools.partial(upstream_save, context), home) as scratch:
        return context.rendered.keep(context.trainer, model, scratch)


def write_rendered(rendered: Mapping[str, bytes], folder: Path) -> None:
    """Write a result of `rendered_files`. The save syncs them later, as it does the script's own files."""
    for path, content in rendered.items():
        with working_on("writing", folder / path):
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content)


def save_on_one_rank(context: TrainerContext, folder: Path, state_dict: Mapping[str, Any] | None) -> None:
    """Implement `Trainer._save`, which runs on one rank and so must be given whole tensors."""
    urls.refuse_as_folder(folder, "_save's output_dir", _COPY_IT)
    trainer = context.trainer
    if state_dict is None and compat.is_sharded_on_load(trainer.model) and _save_on_all_ranks(context, folder):
        return
    if not trainer.args.should_save:
        return
    if handover := context.own_save.handover:
        handover.receive(functools.partial(upstream_save, context), folder, state_dict)
        return
    model = context.model_to_export()
    if not model.backend.sharded:
        assert trainer.model is not None
        upstream_save(context, trainer.model, folder, None if state_dict is None else dict(state_dict))
        return
    shapes = {name: weight.spec.shape for weight in model.weights for name in weight.names}
    shards = [
        name
        for name, value in (state_dict or {}).items()
        if isinstance(value, torch.Tensor) and _is_shard(name, value, shapes)
    ]
    if state_dict is None or shards:
        given = f"shards of {listing(shards, 3)}" if shards else "no state dict"
        raise CheckpointError(
            f"_save was given {given}, and one rank cannot put a sharded model together. Nothing was written. "
            "Call trainer.save_model(folder) on every rank instead."
        )
    upstream_save(context, model.unwrapped().module, folder, dict(state_dict))


def _save_on_all_ranks(context: TrainerContext, folder: Path) -> bool:
    """Serve a `_save` without a state dict, which every rank calls if a `DistributedConfig` has sharded the model.

    Returns false, and does nothing, if the call comes from within a save of ours, which has put the model together.
    """
    if context.own_save.handover or not (model := context.model_to_export()).backend.sharded:
        return False
    args = context.trainer.args
    with assembled(model, folder, None, context.ranks, on_every_disk=args.save_on_each_node) as path:
        if args.should_save:
            whole, tensors = model.unwrapped(values=safetensors.torch.load_file(path))
            upstream_save(context, whole, folder, {name: tensor.detach() for name, tensor in tensors.items()})
    return True


def upstream_save(context: TrainerContext, module: nn.Module, folder: Path, state_dict: dict[str, Any] | None) -> None:
    """Run stock's `_save` on `module`, in place of the trainer's own model."""
    inner = unwrap(module)
    here = writing_here(inner) if isinstance(inner, PreTrainedModel) else contextlib.nullcontext()
    quiet = without_info_logs() if is_temporary(str(folder)) else contextlib.nullcontext()
    with showing_model(context.trainer, module), here, quiet, context.output_dir.unmirrored():
        Trainer._save(context.trainer, os.fspath(folder), state_dict)


def _add_index_if_expected(context: TrainerContext, folder: Path) -> None:
    """With `SHARDED_STATE_DICT`, list even a single file of weights in an index. Every rank must call it.

    Stock writes no model under that setting, so a script that finds no index goes on to merge stock's shards.
    """
    plugin = getattr(context.trainer.accelerator.state, "fsdp_plugin", None)
    if "SHARDED_STATE_DICT" not in str(getattr(plugin, "state_dict_type", None)):
        return
    with context.ranks.together(_SAVING):
        if context.trainer.args.should_save and not (folder / MANIFEST).exists():
            single_file_index.add(folder)


def _add_weight_files(pending: PendingSave, model: LiveModel, files: Sequence[TensorFile]) -> None:
    names = {name for file in files for name in file.sources}
    shards = shards_to_write(MODEL, [weight for weight in model.weights if weight.name in names], pending.ranks.rank)
    pending.add_write(TensorWrite(MODEL, shards, files))


def _write_through_save(
    context: TrainerContext, model: LiveModel, folder: Path, dtype: torch.dtype | None, ranks: Ranks
) -> None:
    """Call the trainer's `_save` with a whole model, which is mapped from a temporary file so that no rank holds it."""
    trainer = context.trainer
    if not model.backend.sharded and dtype is None:
        trainer._save(str(folder))
        return
    with assembled(model, folder, dtype, ranks, on_every_disk=trainer.args.save_on_each_node) as path:
        if trainer.args.should_save:
            with showing_whole(context, model, dtype, safetensors.torch.load_file(path)) as tensors:
                trainer._save(str(folder), state_dict={name: tensor.detach() for name, tensor in tensors.items()})


@contextlib.contextmanager
def showing_whole(
    context: TrainerContext,
    model: LiveModel,
    dtype: torch.dtype | None,
    values: Mapping[str, torch.Tensor],
    *,
    keeps_attributes: bool = False,
) -> Iterator[dict[str, torch.Tensor]]:
    """For a block, make every reference to the model lead to a whole copy with `values`. Yields its tensors."""
    whole, tensors = model.unwrapped(dtype, values)
    with contextlib.ExitStack() as stack:
        if is_held(backend_of(context.wrapped)):  # In a save after an error, training may still be inside the model.
            point_helpers_at(whole, model.backend.model)
        else:
            stack.enter_context(standing_in(whole, model.backend.model, keeps_attributes=keeps_attributes))
        stack.enter_context(showing_unwrapped_model(context.trainer, whole))
        yield tensors


@contextlib.contextmanager
def assembled(
    model: LiveModel, folder: Path, dtype: torch.dtype | None, ranks: Ranks, *, on_every_disk: bool
) -> Iterator[Path]:
    """Yield a temporary file in `folder` that holds all of a model's weights under their live names."""
    entries = [
        SliceEntry.whole(weight.name, exported_spec(weight, dtype), TensorKey(MODEL, weight.name))
        for weight in model.weights
    ]
    scratch = folders.hidden(folder, folders.Purpose.SCRATCH, ranks.broadcast("assembly id", folders.new_id()))
    try:
        with saving_model(scratch / "model", ranks, on_every_disk=on_every_disk) as pending:
            _add_weight_files(pending, model, [TensorFile.of(_WHOLE, entries)])
        with ranks.together(_SAVING):
            yield scratch / "model" / _WHOLE
    finally:
        folders.remove(scratch)
    ranks.barrier("assembly removed")


def _is_shard(name: str, tensor: torch.Tensor, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    if isinstance(tensor, DTensor) or type(tensor).__name__ == "ShardedTensor" or name.endswith("_flat_param"):
        return True
    name = plain_name(name)
    return name in shapes and tuple(tensor.shape) != shapes[name]
