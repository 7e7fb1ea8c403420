"""`TrainerContext`: the trainer, its settings and its checkpoint manager, which every part of this package needs."""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers import Trainer

from trainer_fsdp_fix.backends.detect import backend_of, live_optimizer
from trainer_fsdp_fix.backends.modules import unwrap
from trainer_fsdp_fix.backends.optimizer import LiveOptimizer
from trainer_fsdp_fix.checkpoint.manager import CheckpointManager
from trainer_fsdp_fix.checkpoint.state.frozen_base import BaseFingerprints
from trainer_fsdp_fix.config import FSDPSafeConfig
from trainer_fsdp_fix.distributed import registry
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.trainer.data.position import DataPosition
from trainer_fsdp_fix.hf.trainer.output_dir import OutputDir
from trainer_fsdp_fix.hf.trainer.own_save import OwnSave
from trainer_fsdp_fix.hf.trainer.rendered_files import RenderedFiles
from trainer_fsdp_fix.hf.trainer.state_registry import StateRegistry
from trainer_fsdp_fix.hf.weights.hub_files import ModelFilesCache
from trainer_fsdp_fix.hf.weights.live_model import LiveModel

_SAVE_METHODS = ("_save_checkpoint", "_maybe_log_save_evaluate", "save_model", "_save", "_save_optimizer_and_scheduler")
# These packages' overrides of `_SAVE_METHODS`, apart from `_save`, read nothing from the checkpoint's folder.
_KNOWN_PACKAGES = {"transformers", "trl", "axolotl"}


@dataclass(frozen=True, eq=False)
class TrainerContext:
    """What stays the same for the life of one trainer. It is made before `Trainer.__init__` has run."""

    trainer: Trainer
    user_class: type
    """The trainer's class as the script wrote it, without the two classes that `overrides` puts around it."""
    config: FSDPSafeConfig
    output_dir: OutputDir
    data_position: DataPosition
    files_cache: ModelFilesCache = field(default_factory=ModelFilesCache)
    rendered: RenderedFiles = field(default_factory=RenderedFiles)
    base: BaseFingerprints = field(default_factory=BaseFingerprints)

    @property
    def ranks(self) -> Ranks:
        """All ranks of the job."""
        return registry.job_ranks(self.config.timeout)

    @property
    def step_ranks(self) -> Ranks:
        """The ranks' connection for the exchanges between steps. Its timeout is at least training's `ddp_timeout`."""
        return registry.job_ranks(max(self.config.timeout, self.trainer.args.ddp_timeout), "step")

    @functools.cached_property
    def manager(self) -> CheckpointManager:
        """The checkpoint manager. It is made at its first use, when the process group exists."""
        return CheckpointManager(self.ranks, copy_count=self.config.copy_count, checks_layout=self.config.check_layout)

    @functools.cached_property
    def registry(self) -> StateRegistry:
        """The further state that has been registered with the trainer."""
        return StateRegistry(self.trainer)

    @functools.cached_property
    def own_save(self) -> OwnSave:
        """The script's own version of `_save`, if `overrides` says that it has one."""
        return OwnSave(self.trainer, self.user_class)

    @property
    def wrapped(self) -> nn.Module:
        """The model in all its wrappers, unless the script has since given the trainer another model."""
        model, wrapped = self.trainer.model, self.trainer.model_wrapped
        assert model is not None
        return wrapped if wrapped is not None and unwrap(wrapped) is unwrap(model) else model

    def follow_model(self) -> None:
        """Switch to a model that the script has put in `trainer.model`, such as a PEFT model around the old one."""
        if self.trainer.model is not None:
            self.trainer.model_wrapped = self.wrapped

    def model(self) -> LiveModel:
        """Return the weights that training updates."""
        return LiveModel(backend_of(self.wrapped))

    def model_to_export(self, dtype: torch.dtype | None = None) -> LiveModel:
        """Return the weights that `save_model` writes in `dtype`."""
        return LiveModel(backend_of(self.wrapped).for_export(dtype))

    def optimizer(self) -> LiveOptimizer:
        """Return the trainer's optimizer, with the names of its parameters."""
        return live_optimizer(compat.bare_optimizer(self.trainer.optimizer), {"": self.wrapped})

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return the live groups of the trainer's optimizer."""
        return list(compat.bare_optimizer(self.trainer.optimizer).param_groups)

    def check_layout(self, *, with_optimizer: bool = False) -> None:
        """Compare our shards with what the backend gathers, unless that has been done. Every rank must call it."""
        if self.config.check_layout and backend_of(self.wrapped).sharded:
            self.manager.check_layout(self.wrapped, [self.optimizer()] if with_optimizer else [])

    def overrides(self, method: str) -> bool:
        """Return whether the script has its own version of a method of `Trainer`."""
        if method in vars(self.trainer):
            return True
        return getattr(self.user_class, method, None) is not getattr(Trainer, method, None)

    def overridden_save_method(self) -> str | None:
        """Return the first method that the script has its own version of, among those that a save goes through.

        Those of TRL and Axolotl do not count, nor does a `_save` that only passes the weights on.
        """
        for name in _SAVE_METHODS:
            packages = {kind.__module__.partition(".")[0] for kind in self.user_class.__mro__ if name in vars(kind)}
            if name == "_save":
                if self.overrides(name) and not self.own_save.passes_weights_on:
                    return name
            elif name in vars(self.trainer) or packages - _KNOWN_PACKAGES:
                return name
        return None
