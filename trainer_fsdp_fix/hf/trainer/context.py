"""What the layers around one trainer share."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from transformers import Trainer

from trainer_fsdp_fix.backends.detect import backend_of, live_optimizer
from trainer_fsdp_fix.backends.modules import unwrap
from trainer_fsdp_fix.backends.optimizer import LiveOptimizer
from trainer_fsdp_fix.checkpoint.layout_check import check_layout
from trainer_fsdp_fix.checkpoint.save.pending import Draft
from trainer_fsdp_fix.checkpoint.save.saver import Saver
from trainer_fsdp_fix.checkpoint.state.frozen_base import BaseFingerprints
from trainer_fsdp_fix.config import FSDPSafeConfig
from trainer_fsdp_fix.distributed import registry
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.trainer.data_position import DataPosition
from trainer_fsdp_fix.hf.trainer.output_dir import Redirect
from trainer_fsdp_fix.hf.weights.hub_files import ModelFilesCache
from trainer_fsdp_fix.hf.weights.live_model import LiveModel

if TYPE_CHECKING:
    from trainer_fsdp_fix.hf.trainer.resume import Resume

_SAVE_METHODS = ("_save_checkpoint", "_maybe_log_save_evaluate", "save_model", "_save", "_save_optimizer_and_scheduler")


class TrainerContext:
    """`user_class` is the trainer's class as the script wrote it, without the layers."""

    def __init__(self, trainer: Trainer, user_class: type, config: FSDPSafeConfig) -> None:
        self.trainer: Any = trainer
        self.user_class, self.config = user_class, config
        self.files_cache = ModelFilesCache()
        self.base = BaseFingerprints()
        self.data_position = DataPosition(trainer)
        self.redirect = Redirect(trainer)
        self.draft: Draft | None = None
        """The checkpoint that is being written."""
        self.resume: Resume | None = None
        self.damaged: set[str] = set()
        """The checkpoints in the output folder that a resume passed over."""
        self.trial: Any = None
        self.save_is_due = False
        """A save at the last step of an epoch waits for the end of that epoch."""
        self.after_evaluation: tuple[object, dict[str, Any]] | None = None
        """The random state outside the last evaluation, and the one at its end."""
        self.is_planned_save = False
        """Whether the training loop is the one that saves. Any other caller expects a finished folder."""
        self.way_of_saving = ""
        self.lack_of_memory: str | None = None
        """Why snapshots do not fit, or nothing. Measured once, since the snapshots then take their share."""
        self.layout_is_checked = False
        self.first_trained: set[str] | None = None
        """The parameters that the optimizer had when training began."""
        self._saver: Saver | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Ray Tune pickles a trainer. Connections and plans are made anew."""
        return TrainerContext, (self.trainer, self.user_class, self.config)

    @property
    def ranks(self) -> Ranks:
        return registry.job_ranks(self.config.timeout)

    @property
    def saver(self) -> Saver:
        if self._saver is None:
            self._saver = Saver(self.ranks, self.config.copy_count)
        return self._saver

    @property
    def root(self) -> Path:
        """The folder that holds this run's checkpoints."""
        with self.redirect.suspended():
            return Path(self.trainer._get_output_dir(self.trial))

    @property
    def wrapped(self) -> nn.Module:
        """The model in all its wrappers, unless the script has since given the trainer another model."""
        model, wrapped = self.trainer.model, self.trainer.model_wrapped
        return wrapped if wrapped is not None and unwrap(wrapped) is unwrap(model) else model  # type: ignore[no-any-return]

    def follow_model(self) -> None:
        """If the script has set `trainer.model`, for example to a PEFT model around the old one, go on with that."""
        self.trainer.model_wrapped = self.wrapped

    def model(self) -> LiveModel:
        return LiveModel(backend_of(self.wrapped))

    def model_to_export(self, dtype: torch.dtype | None = None) -> LiveModel:
        return LiveModel(backend_of(self.wrapped).for_export(dtype))

    def optimizer(self) -> LiveOptimizer:
        return live_optimizer(compat.bare_optimizer(self.trainer.optimizer), {"": self.wrapped})

    def check_layout(self, *, with_optimizer: bool) -> None:
        """Compare our pieces of the model with what its backend gathers. Every rank must call it."""
        backend = backend_of(self.wrapped)
        if self.config.check_layout and backend.sharded:
            with self.ranks.together("check the layout of the shards"):
                check_layout(backend, self.ranks, [self.optimizer()] if with_optimizer else [])
            self.layout_is_checked = True

    def overridden_save_method(self) -> str | None:
        """The first method that the script has its own version of, among those that a save goes through.

        TRL's override does not count: it only writes a model card, before the save.
        """
        for name in _SAVE_METHODS:
            packages = {kind.__module__.partition(".")[0] for kind in self.user_class.__mro__ if name in vars(kind)}
            if name in vars(self.trainer) or packages - {"transformers", "trl"}:
                return name
        return None

    def overrides(self, method: str) -> bool:
        """Whether the script has its own version of a method of `Trainer`."""
        return method in vars(self.trainer) or getattr(self.user_class, method, None) is not getattr(
            Trainer, method, None
        )

    def draft_at(self, folder: str | Path | None) -> Draft | None:
        """The checkpoint that is being written, if `folder` is a name for it."""
        if self.draft is None or folder is None:
            return None
        names = (self.draft.folder, self.root / self.draft.folder.name)
        return self.draft if Path(folder).resolve() in [name.resolve() for name in names] else None
