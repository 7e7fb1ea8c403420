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
from trainer_fsdp_fix.checkpoint.save.writes import Entry, TensorFile
from trainer_fsdp_fix.checkpoint.state.master_weights import view_to_publish
from trainer_fsdp_fix.checkpoint.state.model_weights import model_contents
from trainer_fsdp_fix.config import parse_dtype
from trainer_fsdp_fix.distributed.events import announce, await_announcement, next_event, withdraw
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.formats.filenames import NAME
from trainer_fsdp_fix.hf.patches.scoped import replaced
from trainer_fsdp_fix.hf.patches.transformers_model import writing_here
from trainer_fsdp_fix.hf.trainer.context import Run
from trainer_fsdp_fix.hf.weights.hub_files import Layout
from trainer_fsdp_fix.hf.weights.live_model import LiveModel, exported_spec
from trainer_fsdp_fix.hf.weights.non_adapter import with_non_adapter_file
from trainer_fsdp_fix.messages import listing
from trainer_fsdp_fix.sharding.names import MODEL, plain_name
from trainer_fsdp_fix.sharding.shard import Key
from trainer_fsdp_fix.storage import folders

_WHOLE = "whole.safetensors"


def save_model(run: Run, folder: Path) -> None:
    """A collective if the model is sharded. If not, the ranks that write need no other, and the rest wait."""
    if folders.step_of(folder.name) is not None:
        run.saver.let_land()
    dtype = parse_dtype(run.config.export_dtype)
    model, args = run.model_to_export(dtype), run.trainer.args
    if model.backend.has_masters:
        with run.ranks.together("save the model with save_model"):
            model = LiveModel(view_to_publish(model.backend, run.ranks))
    if model.backend.sharded or run.draft:
        write_model(run, model, folder, dtype)
        return
    event = next_event(f"save_model at step {run.trainer.state.global_step}", run.ranks)
    if not args.should_save:
        writer = args.process_index - args.local_process_index if args.save_on_each_node else 0
        await_announcement(writer, event, run.config.timeout)
        return
    withdraw(event)
    try:
        write_model(run, model, folder, dtype)
    except Exception as error:
        announce(event, str(error) or repr(error))
        raise
    announce(event)


def write_model(run: Run, model: LiveModel, folder: Path, dtype: torch.dtype | None) -> None:
    """A collective if the model is sharded."""
    if not (model.backend.sharded or run.trainer.args.should_save):
        return
    ranks = run.ranks if model.backend.sharded else Ranks()
    with ranks.together("save the model with save_model"):
        layout = layout_of(run, model, ranks, dtype=dtype, hub=True)
        is_checkpoint = any(ranks.gather("into a checkpoint", (folder / NAME).exists()))
    export = functools.partial(exporting, folder, ranks, everywhere=run.trainer.args.save_on_each_node)
    if layout.streamable:
        with export() as draft:
            _write_tensors(model, layout, draft)
            write_description(run, model, layout, draft, dtype)
        return
    if is_checkpoint:  # Its manifest must get a say before anything is overwritten.
        with export() as draft:
            _write_through_save(run, model, draft.folder, dtype, ranks)
    else:
        with saving_in_place(folder) if run.trainer.args.should_save else contextlib.nullcontext():
            _write_through_save(run, model, folder, dtype, ranks)
    adapters = run.layouts.of(model, ranks, dtype=dtype, hub=True).by_other_means()
    if (rest := with_non_adapter_file(adapters, model, MODEL, ranks, dtype)).files:
        with export() as draft:
            _write_tensors(model, rest, draft)


def layout_of(
    run: Run, model: LiveModel, ranks: Ranks, *, dtype: torch.dtype | None = None, hub: bool = False
) -> Layout:
    """A collective. The script's own `_save` must do the writing, if it has one."""
    layout = with_non_adapter_file(run.layouts.of(model, ranks, dtype=dtype, hub=hub), model, MODEL, ranks, dtype)
    wants_pickles = not getattr(run.trainer.args, "save_safetensors", True)
    return layout.by_other_means() if run.overrides("_save") or wants_pickles or not layout.streamable else layout


def write_description(
    run: Run, model: LiveModel, layout: Layout, draft: Draft, dtype: torch.dtype | None = None
) -> None:
    """All that stock `_save` writes except the weights: config, tokenizer, arguments, remote code."""
    layout.describe(draft, model, dtype, functools.partial(stock_save, run))


def save_on_one_rank(run: Run, folder: Path, state_dict: Mapping[str, Any] | None) -> None:
    """`Trainer._save`, which is no collective and so cannot put shards together."""
    trainer, model = run.trainer, run.model_to_export()
    if not trainer.args.should_save:
        return
    if state_dict is None and not model.backend.sharded:
        stock_save(run, trainer.model, folder, None)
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
    stock_save(run, model.twin()[0] if model.backend.sharded else trainer.model, folder, dict(state_dict))


def _write_tensors(model: LiveModel, layout: Layout, draft: Draft) -> None:
    names = {name for file in layout.files for name in file.sources}
    weights = [weight for weight in model.weights if weight.name in names]
    draft.write_tensors(model_contents(MODEL, weights, layout.files, draft.ranks.rank, resumable=False))


def _write_through_save(run: Run, model: LiveModel, folder: Path, dtype: torch.dtype | None, ranks: Ranks) -> None:
    """`_save` wants a whole model. It gets one that is mapped from a temporary file, so no rank has to hold it."""
    trainer = run.trainer
    if not model.backend.sharded and dtype is None:
        trainer._save(str(folder))
        return
    with _assembled(model, folder, dtype, ranks, everywhere=trainer.args.save_on_each_node) as path:
        if trainer.args.should_save:
            twin, tensors = model.twin(dtype, safetensors.torch.load_file(path))
            state_dict = {name: tensor.detach() for name, tensor in tensors.items()}
            with replaced(trainer, "model", twin):
                trainer._save(str(folder), state_dict=state_dict)


@contextlib.contextmanager
def _assembled(
    model: LiveModel, folder: Path, dtype: torch.dtype | None, ranks: Ranks, *, everywhere: bool
) -> Iterator[Path]:
    entries = [Entry(weight.name, exported_spec(weight, dtype), Key(MODEL, weight.name)) for weight in model.weights]
    contents = model_contents(MODEL, model.weights, [TensorFile.of(_WHOLE, entries)], ranks.rank, resumable=False)
    scratch = folders.hidden(folder, "scratch", ranks.broadcast("assembly id", folders.new_id()))
    try:
        with exporting(scratch / "model", ranks, everywhere=everywhere) as draft:
            draft.write_tensors(contents)
        with ranks.together("save the model with save_model"):
            yield scratch / "model" / _WHOLE
    finally:
        folders.remove(scratch)
    ranks.barrier("assembly removed")


def stock_save(run: Run, module: nn.Module, folder: Path, state_dict: dict[str, Any] | None) -> None:
    """Run stock's `_save` on another module than the trainer's own."""
    inner = unwrap(module)
    here = writing_here(inner) if isinstance(inner, PreTrainedModel) else contextlib.nullcontext()
    with replaced(run.trainer, "model", module), here, run.redirect.lifted():
        Trainer._save(run.trainer, os.fspath(folder), state_dict)


def _is_shard(name: str, tensor: torch.Tensor, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    if isinstance(tensor, DTensor) or type(tensor).__name__ == "ShardedTensor" or name.endswith("_flat_param"):
        return True
    name = plain_name(name)
    return name in shapes and tuple(tensor.shape) != shapes[name]
