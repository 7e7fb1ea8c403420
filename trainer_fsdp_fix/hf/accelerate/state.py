"""`save_state` and `load_state` for custom accelerate loops."""

import functools
import os
import time
import weakref
from pathlib import Path
from typing import Any, NamedTuple

from accelerate import Accelerator
from torch import nn

from trainer_fsdp_fix import flags
from trainer_fsdp_fix.backends.detect import backend_of, live_optimizer
from trainer_fsdp_fix.backends.modules import is_engine
from trainer_fsdp_fix.backends.optimizer import LiveOptimizer
from trainer_fsdp_fix.checkpoint.layout_check import check_layout
from trainer_fsdp_fix.checkpoint.lifecycle.recovery import recover_folder
from trainer_fsdp_fix.checkpoint.load import migration, opening
from trainer_fsdp_fix.checkpoint.load.opening import Checkpoint
from trainer_fsdp_fix.checkpoint.save.pending import Draft
from trainer_fsdp_fix.checkpoint.save.saver import Saver
from trainer_fsdp_fix.checkpoint.state import param_groups
from trainer_fsdp_fix.checkpoint.state.frozen_base import BaseFingerprints
from trainer_fsdp_fix.checkpoint.state.master_weights import load_masters
from trainer_fsdp_fix.checkpoint.state.model_weights import check_weights, load_weights
from trainer_fsdp_fix.checkpoint.state.module_state import load_own_state
from trainer_fsdp_fix.checkpoint.state.optimizer import save_optimizer_state, saved_optimizer
from trainer_fsdp_fix.config import FSDPSafeConfig
from trainer_fsdp_fix.distributed import registry
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.accelerate import checkpoint_naming, extra_state
from trainer_fsdp_fix.hf.weights import external_names
from trainer_fsdp_fix.hf.weights.hub_files import ModelFilesCache
from trainer_fsdp_fix.hf.weights.live_model import LiveModel
from trainer_fsdp_fix.hf.weights.non_adapter import with_non_adapter_file
from trainer_fsdp_fix.hf.weights.state_items import check_base, model_to_save, save_weights
from trainer_fsdp_fix.messages import logger
from trainer_fsdp_fix.sharding.names import numbered, prefix_of

Folder = str | os.PathLike[str] | None


class _Kept(NamedTuple):
    """What lasts from one call to the next, so that plans are made once."""

    config: FSDPSafeConfig
    saver: Saver
    files_cache: ModelFilesCache
    base: BaseFingerprints


_kept: weakref.WeakKeyDictionary[Accelerator, _Kept] = weakref.WeakKeyDictionary()
# For each model whose layout has been checked, the optimizers that were prepared at the time.
_checked: weakref.WeakKeyDictionary[nn.Module, list[int]] = weakref.WeakKeyDictionary()


def save_state(accelerator: Accelerator, folder: Folder = None, *, safe_config: FSDPSafeConfig | None = None) -> Path:
    """Save all that `accelerator.save_state` saves. Every rank must call it; it returns when the folder is whole.

    `folder` may differ by node, and keeps whatever else it holds. With `automatic_checkpoint_naming`, accelerate's
    names and `total_limit` apply instead. Returns this rank's path to the checkpoint.
    """
    kept = _kept_for(accelerator, flags.configured(safe_config))
    config, saver = kept.config, kept.saver
    prepared, project = compat.prepared_by(accelerator), accelerator.project_configuration
    target = checkpoint_naming.to_save(project, folder)
    _check_layouts(prepared, config, saver.ranks)
    recover_folder(target, saver.ranks)
    with saver.checkpoint(target, model_everywhere=project.save_on_each_node, in_place=True) as draft:
        for item, module in _models(prepared).items():
            _save_model(draft, item, module, kept)
        for item, live in _optimizers(prepared).items():
            save_optimizer_state(draft, item, live)
        extra_state.save(draft, accelerator, prepared)
        for hook in prepared.save_hooks:
            hook(list(prepared.models), [model.state_dict() for model in _unsharded(prepared)], str(draft.folder))
    checkpoint_naming.after_saving(project, saver)
    return target


def load_state(accelerator: Accelerator, folder: Folder = None, *, safe_config: FSDPSafeConfig | None = None) -> None:
    """Load what `save_state`, accelerate or Trainer wrote, on any number of ranks and any backend.

    Every rank must call it. Nothing is changed unless the checkpoint is whole and fits all that was prepared.
    """
    kept = _kept_for(accelerator, flags.configured(safe_config))
    config, files_cache = kept.config, kept.files_cache
    ranks, prepared = kept.saver.ranks, compat.prepared_by(accelerator)
    source = checkpoint_naming.to_load(accelerator.project_configuration, folder, ranks)
    recover_folder(source, ranks)
    checkpoint = opening.open_checkpoint(source, ranks, copy_count=config.copy_count)
    _check_layouts(prepared, config, ranks)
    began = time.perf_counter()
    with ranks.together(f"load {source.name}"):
        models = {item: LiveModel(backend_of(module)) for item, module in _models(prepared).items()}
        lives = _optimizers(prepared)
        _check_owners(checkpoint, [*models, *lives])
        migration.migrate(checkpoint, {item: model.backend for item, model in models.items()})
        weights_only = not any(item.startswith("optimizer") for item in checkpoint.manifest.info["owners"])
        by_prefix = {prefix_of(item): model for item, model in models.items()}
        optimizers = {
            item: None
            if weights_only
            else saved_optimizer(
                checkpoint,
                item,
                live,
                allow_fresh=config.allow_fresh_optimizer,
                prepare=functools.partial(external_names.name_optimizer, checkpoint, item, live, by_prefix),
            )
            for item, live in lives.items()
        }
        required = {
            item: external_names.required_weights(checkpoint, item, model, files_cache)
            for item, model in models.items()
        }
        for item, model in models.items():
            check_weights(checkpoint, item, model.backend, required[item])
            check_base(checkpoint, item, model, kept.base)
        extras = extra_state.SavedCheckpoint(checkpoint, accelerator, prepared, may_lack=weights_only)
        ranks.barrier("everything fits")
        for item, model in models.items():
            load_weights(checkpoint, item, model.backend, required[item])
            if any(optimizers.values()):
                load_masters(checkpoint, item, model.backend)
            load_own_state(checkpoint, item, model.backend)
        matches = dict(zip(map(id, prepared.optimizers), optimizers.values(), strict=True))
        for scheduler, state in extras.schedulers():
            saved = matches.get(
                id(compat.bare_optimizer(getattr(getattr(scheduler, "scheduler", None), "optimizer", None)))
            )
            if saved or all(optimizers.values()):
                param_groups.restore_scheduler(scheduler, state, saved.matches if saved else None)
        for saved in filter(None, optimizers.values()):
            saved.restore()
        for hook in prepared.load_hooks:
            hook(_unsharded(prepared), str(source))
        extras.restore()
    checkpoint.seconds += time.perf_counter() - began
    checkpoint.log_load()
    if ranks.is_main and (absent := [*(lives if weights_only else ()), *extras.absent]):
        logger.warning("%s has no state for: %s. These stay as the script made them.", source, ", ".join(absent))


def _kept_for(accelerator: Accelerator, config: FSDPSafeConfig) -> _Kept:
    if accelerator not in _kept or _kept[accelerator].config != config:
        saver = Saver(registry.job_ranks(config.timeout), config.copy_count)
        _kept[accelerator] = _Kept(config, saver, ModelFilesCache(), BaseFingerprints(as_loaded=False))
    return _kept[accelerator]


def _check_layouts(prepared: compat.Prepared, config: FSDPSafeConfig, ranks: Ranks) -> None:
    """Check each model at its first save or load, and again if another optimizer has been prepared since."""
    optimizers = [id(optimizer) for optimizer in prepared.optimizers]
    for item, module in _models(prepared).items():
        if config.check_layout and _checked.get(module) != optimizers:
            with ranks.together("check the layout of the shards"):
                check_layout(backend_of(module), ranks, list(_optimizers(prepared).values()), prefix_of(item))
            _checked[module] = optimizers


def _models(prepared: compat.Prepared) -> dict[str, nn.Module]:
    """A sharded model that is only registered, such as a moving average, is saved like a prepared one."""
    registered = [item for item in prepared.objects if extra_state.is_sharded_model(item)]
    return {numbered("model", index): model for index, model in enumerate([*prepared.models, *registered])}


def _optimizers(prepared: compat.Prepared) -> dict[str, LiveOptimizer]:
    models = {prefix_of(item): model for item, model in _models(prepared).items()}
    return {numbered("optimizer", index): live_optimizer(one, models) for index, one in enumerate(prepared.optimizers)}


def _unsharded(prepared: compat.Prepared) -> list[nn.Module]:
    """The models that accelerate hands to hooks."""
    return [model for model in prepared.models if not (backend_of(model).sharded or is_engine(model))]


def _save_model(draft: Draft, item: str, module: nn.Module, kept: _Kept) -> None:
    def describe(unwrapped: Any, folder: Path, state_dict: dict[str, Any]) -> None:
        if compat.is_pretrained(unwrapped):
            unwrapped.save_pretrained(str(folder), state_dict=state_dict)

    model = model_to_save(module, draft.ranks)
    model_files = with_non_adapter_file(kept.files_cache.of(model, draft.ranks, item=item), model, item, draft.ranks)
    model_files = model_files if item == "model" else model_files.under(item)
    save_weights(draft, item, model, model_files, kept.base)
    if model_files.streamable:
        model_files.write_metadata(draft, model, None, describe)


def _check_owners(checkpoint: Checkpoint, live: list[str]) -> None:
    """With no optimizer at all, the script only wants the weights."""
    trains = any(item.startswith("optimizer") for item in live)
    left = [item for item in checkpoint.manifest.info.get("owners", ()) if item not in live]
    if left and (trains or not all(item.startswith("optimizer") for item in left)):
        raise CheckpointError(
            f"it also holds {', '.join(left)}, which this accelerator has not been given. Prepare the same models and "
            "optimizers, in the same order, before load_state."
        )
