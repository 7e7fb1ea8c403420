"""`save_state` and `load_state`: checkpoints for custom accelerate loops."""

import functools
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch import nn

from trainer_fsdp_fix import flags, urls
from trainer_fsdp_fix.backends.detect import backend_of, live_optimizer
from trainer_fsdp_fix.backends.modules import is_engine
from trainer_fsdp_fix.backends.optimizer import LiveOptimizer
from trainer_fsdp_fix.checkpoint.catalog.naming import Naming
from trainer_fsdp_fix.checkpoint.catalog.retention import Retention
from trainer_fsdp_fix.checkpoint.load.opening import OpenCheckpoint, open_checkpoint
from trainer_fsdp_fix.checkpoint.load.source import CheckpointSource
from trainer_fsdp_fix.checkpoint.load.unchanged import read_unchanged
from trainer_fsdp_fix.checkpoint.manager import CheckpointManager, SaveOptions
from trainer_fsdp_fix.checkpoint.save.hook_queue import Hook, HookQueue
from trainer_fsdp_fix.checkpoint.save.pending import PendingSave
from trainer_fsdp_fix.checkpoint.state.frozen_base import BaseFingerprints, FrozenBase
from trainer_fsdp_fix.checkpoint.state.item import StatefulItem
from trainer_fsdp_fix.checkpoint.state.master_weights import MasterWeights
from trainer_fsdp_fix.checkpoint.state.module_state import ModuleState
from trainer_fsdp_fix.checkpoint.state.optimizer import OptimizerState, no_state
from trainer_fsdp_fix.checkpoint.state.registered import is_sharded_model
from trainer_fsdp_fix.config import FSDPSafeConfig
from trainer_fsdp_fix.distributed import registry
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.accelerate import checkpoint_naming
from trainer_fsdp_fix.hf.accelerate.loop_state import LoopState, Schedulers
from trainer_fsdp_fix.hf.accelerate.remote import LoopRemote, downloaded
from trainer_fsdp_fix.hf.weights.hub_files import ModelFilesCache
from trainer_fsdp_fix.hf.weights.live_model import LiveModel
from trainer_fsdp_fix.hf.weights.non_adapter import with_non_adapter_file
from trainer_fsdp_fix.hf.weights.optimizer_names import describe_parameters
from trainer_fsdp_fix.hf.weights.state_items import items_to_save, model_to_save, weights_to_load
from trainer_fsdp_fix.messages import announce, logger
from trainer_fsdp_fix.sharding.names import MODEL, OPTIMIZER, is_optimizer, numbered, prefix_of, registered_name

Folder = str | os.PathLike[str] | None
OnFinished = Callable[[Path], object] | None


def save_state(
    accelerator: Accelerator,
    folder: Folder = None,
    *,
    safe_config: FSDPSafeConfig | None = None,
    on_finished: OnFinished = None,
) -> Path:
    """Save all that `accelerator.save_state` saves. Every rank must call it; it returns when the folder is whole.

    With the setting `remote`, the upload then goes on in the background.

    Args:
        accelerator: Whatever it has prepared or registered is saved.
        folder: It may differ by node, and keeps whatever else it holds. With `automatic_checkpoint_naming`,
            accelerate's names and `total_limit` apply instead.
        safe_config: The settings. Flags and variables override them.
        on_finished: Is called with the finished folder, in a thread, on the lowest rank of each disk. Until it returns,
            the folder is neither pruned nor replaced. Its error is raised by the next save or `wait_for_uploads`.

    Returns:
        This rank's path to the checkpoint.

    Raises:
        ValueError: If there is neither a folder nor automatic naming, or the folder is a URL.
        CheckpointError: On every rank, if the save fails on any.
    """
    adapter, project = _adapter_for(accelerator, flags.configured(safe_config)), accelerator.project_configuration
    is_series = project.automatic_checkpoint_naming
    retention = checkpoint_naming.retention_of(project, adapter.config) if is_series else None
    target = None if is_series else checkpoint_naming.given(folder)
    with adapter.remote.saving(project, retention):
        target = target or checkpoint_naming.next_folder(project, adapter.manager)
        adapter.save(accelerator, target, retention, on_finished)
        project.iteration += 1
    adapter.hooks.keep_up(adapter.manager.ranks, may_wait=bool(retention and not retention.keeps_all))
    return target


def wait_for_uploads(accelerator: Accelerator) -> None:
    """Wait until the `remote` has what `save_state` has made, and each `on_finished` has returned.

    Every rank must call it. Without this call, the process waits for them as it exits.

    Args:
        accelerator: The one that has saved.

    Raises:
        RemoteError: If the remote cannot be reached, or refuses an upload.
        CheckpointError: If a checkpoint cannot be uploaded for another reason, or an `on_finished` has raised.
    """
    if adapter := _adapters.get(accelerator):
        adapter.remote.wait(accelerator.project_configuration)


def load_state(accelerator: Accelerator, folder: Folder = None, *, safe_config: FSDPSafeConfig | None = None) -> None:
    """Load what `save_state`, accelerate or Trainer wrote, on any number of ranks and any backend.

    Every rank must call it. Nothing is changed unless the checkpoint is whole and fits all that was prepared.

    Args:
        accelerator: It must have prepared and registered the same things as the one that saved, in the same order.
            With no optimizer, only the weights are loaded.
        folder: This rank's path to the checkpoint, or its URL. With `automatic_checkpoint_naming`, by default the
            newest that is whole and finite; with `auto_resume` too, nothing is loaded if there is none yet. What is
            missing or damaged is fetched from the `remote`, if that is set.
        safe_config: The settings. Flags and variables override them.

    Raises:
        NoCheckpointError: If no node has anything in the folder.
        DamagedCheckpointError: If a file has no good copy on any node.
        OptimizerMismatchError: If the saved optimizer does not fit, and `allow_fresh_optimizer` is not set.
        CheckpointError: If anything else does not fit.
    """
    adapter, project = _adapter_for(accelerator, flags.configured(safe_config)), accelerator.project_configuration
    manager = adapter.manager
    adapter.remote.connect(project, writes=bool(compat.prepared_by(accelerator).optimizers))
    if folder is None and project.automatic_checkpoint_naming:
        adapter.load_latest(accelerator, checkpoint_naming.root_of(project))
    elif urls.is_url(folder):
        with downloaded(str(folder), project, manager.ranks) as path:
            adapter.load(accelerator, open_checkpoint(path, manager.ranks))
    else:
        path = checkpoint_naming.given(folder)
        read_unchanged(path, manager.ranks, lambda: adapter.load(accelerator, manager.open(path)))
    if project.automatic_checkpoint_naming:
        checkpoint_naming.skip_used_numbers(project, manager)


class _LoopAdapter:
    """Connects one accelerator to a `CheckpointManager`. It lasts from call to call, so that plans are made once."""

    def __init__(self, config: FSDPSafeConfig) -> None:
        ranks = registry.job_ranks(config.timeout)
        self.config = config
        self.manager = CheckpointManager(ranks, copy_count=config.copy_count, checks_layout=config.check_layout)
        self.remote = LoopRemote(self.manager, config)
        self.hooks = HookQueue(self.manager.followers, self.manager.pins)
        self._files_cache = ModelFilesCache()
        self._base = BaseFingerprints(as_loaded=False)

    def save(
        self, accelerator: Accelerator, target: Path, retention: Retention | None, on_finished: OnFinished
    ) -> None:
        """Save to one of a series of checkpoints, or without `retention` to a folder that stands alone."""
        prepared, on_each_node = compat.prepared_by(accelerator), accelerator.project_configuration.save_on_each_node
        options = SaveOptions(in_place=retention is None, model_on_every_disk=on_each_node)
        self._check_layouts(prepared)
        with self.manager.saving(target, options) as pending:
            pending.retention = retention or Retention()
            pending.info["ranks_per_batch"] = compat.ranks_per_batch(accelerator)
            for name, module in _models(prepared).items():
                self._add_model(pending, name, module)
            optimizers = [OptimizerState(name, live) for name, live in _optimizers(prepared).items()]
            pending.add([*optimizers, LoopState(accelerator, prepared)])
            for hook in prepared.save_hooks:
                hook(list(prepared.models), [model.state_dict() for model in _unsharded(prepared)], str(pending.folder))
            afterwards = []
            if on_finished and pending.topology.is_first_on_disk:
                afterwards.append(Hook("on_finished", functools.partial(on_finished, target)))
            self.hooks.expect(target.name, afterwards, pending.ranks)

    def load_latest(self, accelerator: Accelerator, root: Path) -> None:
        trains = bool(compat.prepared_by(accelerator).optimizers)
        latest = self.manager.latest(
            root, Naming.SAVES, needs_optimizer=trains and not self.config.allow_fresh_optimizer
        )
        if self.config.auto_resume and latest.has_none:
            return
        checkpoint = latest.require(root, self.manager.ranks)
        self.load(accelerator, checkpoint)
        if trains:
            self.manager.folders.restore_copies_beside(checkpoint, root, Naming.SAVES)

    def load(self, accelerator: Accelerator, checkpoint: OpenCheckpoint) -> None:
        prepared, folder = compat.prepared_by(accelerator), checkpoint.folder
        self._check_layouts(prepared)
        checkpoint.source.set_parallelism(*compat.parallel_sizes(accelerator))
        with checkpoint.loading():
            models = {name: LiveModel(backend_of(module)) for name, module in _models(prepared).items()}
            lives = _optimizers(prepared)
            _require_all_prepared(checkpoint.source, [*models, *lives])
            weights_only = not any(map(is_optimizer, checkpoint.source.items))
            if lives and checkpoint.source.lost_optimizer and not self.config.allow_fresh_optimizer:
                raise no_state(checkpoint.source)
            optimizers = [self._optimizer_to_load(name, live, models) for name, live in lives.items()]
            items: list[StatefulItem] = []
            for name, model in models.items():
                items += self._model_to_load(name, model, optimizers)

            def run_hooks() -> None:
                for hook in prepared.load_hooks:
                    hook(_unsharded(prepared), str(folder))

            loop = LoopState(accelerator, prepared, may_lack=weights_only, before_restoring=run_hooks)
            items.append(Schedulers(loop, optimizers))
            if not weights_only:
                items += optimizers
            self.manager.load(checkpoint, [*items, loop])
        self.manager.start(checkpoint)
        if self.manager.ranks.is_main:
            announce(checkpoint.describe_load())
        absent = [*lives, *loop.absent] if weights_only else loop.absent
        if absent and self.manager.ranks.is_main:
            logger.warning("%s has no state for: %s. These stay as the script made them.", folder, ", ".join(absent))

    def _add_model(self, pending: PendingSave, name: str, module: nn.Module) -> None:
        """Add a model. The first one's files lie at the top of the folder, and each other's in a subfolder."""
        ranks = pending.ranks
        model = model_to_save(module, ranks)
        model_files = with_non_adapter_file(self._files_cache.of(model, ranks, item=name), model, name, ranks)
        if name != MODEL:
            model_files = model_files.under(name)
        pending.add(items_to_save(name, model, model_files, self._base))
        if model_files.streamable:
            model_files.write_metadata(pending, model, None, _save_pretrained)

    def _model_to_load(self, name: str, model: LiveModel, optimizers: list[OptimizerState]) -> list[StatefulItem]:
        return [
            weights_to_load(name, model, self._files_cache),
            FrozenBase(name, model.weights, self._base),
            MasterWeights(name, model.backend, only_with=optimizers),
            ModuleState(name, model.backend),
        ]

    def _optimizer_to_load(self, name: str, live: LiveOptimizer, models: dict[str, LiveModel]) -> OptimizerState:
        describe = functools.partial(describe_parameters, live, {prefix_of(item): one for item, one in models.items()})
        return OptimizerState(name, live, allow_fresh=self.config.allow_fresh_optimizer, describe_parameters=describe)

    def _check_layouts(self, prepared: compat.Prepared) -> None:
        """Check each model at its first save or load, and again if another optimizer has been prepared since."""
        if self.config.check_layout:
            with self.manager.ranks.together("check the layout of the shards"):
                optimizers = list(_optimizers(prepared).values())
                for name, module in _models(prepared).items():
                    self.manager.check_layout(module, optimizers, prefix_of(name))


# An adapter must not refer to its accelerator, or the accelerator would never be garbage-collected.
_adapters: weakref.WeakKeyDictionary[Accelerator, _LoopAdapter] = weakref.WeakKeyDictionary()


def _adapter_for(accelerator: Accelerator, config: FSDPSafeConfig) -> _LoopAdapter:
    before = _adapters.get(accelerator)
    if before is None or before.config != config:
        _adapters[accelerator] = _LoopAdapter(config)
        if before:
            _adapters[accelerator].manager.folders.job = before.manager.folders.job
            before.manager.followers.wait(before.manager.ranks)
    return _adapters[accelerator]


def _models(prepared: compat.Prepared) -> dict[str, nn.Module]:
    """Return the models by item name. A sharded one that is only registered, such as a moving average, is included."""
    registered = [item for item in prepared.objects if is_sharded_model(item)]
    return {numbered(MODEL, index): model for index, model in enumerate([*prepared.models, *registered])}


def _optimizers(prepared: compat.Prepared) -> dict[str, LiveOptimizer]:
    models = {prefix_of(name): model for name, model in _models(prepared).items()}
    return {numbered(OPTIMIZER, index): live_optimizer(one, models) for index, one in enumerate(prepared.optimizers)}


def _unsharded(prepared: compat.Prepared) -> list[nn.Module]:
    """Return the models that accelerate hands to its hooks."""
    return [model for model in prepared.models if not (backend_of(model).sharded or is_engine(model))]


def _save_pretrained(model: Any, folder: Path, state_dict: dict[str, Any]) -> None:
    if compat.is_pretrained(model):
        model.save_pretrained(str(folder), state_dict=state_dict)


def _require_all_prepared(source: CheckpointSource, prepared: list[str]) -> None:
    """Raise if a checkpoint holds an item that would be dropped. A script with no optimizer only wants the weights."""
    dropped = [item for item in source.items if item not in prepared and registered_name(item) is None]
    if dropped and (any(map(is_optimizer, prepared)) or not all(map(is_optimizer, dropped))):
        raise CheckpointError(
            f"it also holds {', '.join(dropped)}, which this accelerator has not been given. Prepare the same models "
            "and optimizers, in the same order, before load_state."
        )
