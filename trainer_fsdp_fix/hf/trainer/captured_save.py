"""`CapturedSaves`: scheduled saves that hold up training only for a snapshot and one exchange between the ranks."""

import contextlib
import time
from collections.abc import Iterator, Set
from typing import Any, NamedTuple

import torch

from trainer_fsdp_fix.checkpoint.manager import SaveOptions
from trainer_fsdp_fix.checkpoint.save.pending import PendingSave
from trainer_fsdp_fix.checkpoint.save.snapshot import Overlap
from trainer_fsdp_fix.checkpoint.state import rng
from trainer_fsdp_fix.hf.trainer import save_model
from trainer_fsdp_fix.hf.trainer.async_policy import AsyncPolicy
from trainer_fsdp_fix.hf.trainer.capture import Capturer
from trainer_fsdp_fix.hf.trainer.checkpoint_hooks import CheckpointHooks
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.hf.trainer.retention import retention_of
from trainer_fsdp_fix.hf.weights.state_items import model_to_save
from trainer_fsdp_fix.messages import logger


class _Report(NamedTuple):
    """What a rank tells the others in the one exchange of a captured save."""

    has_captured: bool
    flos: float
    is_best: bool
    wants_hooks: bool


class CapturedSaves:
    """Saves a `Capturer`'s snapshot in the background, if all ranks took one. Every rank must call each method."""

    def __init__(self, context: TrainerContext, policy: AsyncPolicy, hooks: CheckpointHooks) -> None:
        self.capturer = Capturer(context)
        self._context, self._policy, self._hooks = context, policy, hooks

    def warm_up(self) -> None:
        """After the first step, describe the state and allocate the snapshot, so that the first save need not."""
        context, manager = self._context, self._context.manager
        if self._policy.background_ranks() is None:
            return
        with context.ranks.together("prepare to save"), rng.preserved([context.trainer.args.device]):
            manager.begin_snapshot(Overlap())
            model = model_to_save(context.wrapped, context.ranks)
            model_files = save_model.model_files_of(context, model, context.ranks)
            self.capturer.note(model, model_files)
            if model_files.streamable and context.ranks.is_main and not context.overridden_save_method():
                save_model.rendered_files(context, model, context.output_dir.root)
            with _ignoring_capture_errors():
                self.capturer.rehearse(model, model_files)

    def try_to_save(self, overlap: Overlap, info: dict[str, Any], first_trained: Set[str] | None) -> bool:
        """Save this step with `info` in its manifest, or return false on all ranks. See `Capturer.capture`."""
        context, trainer, manager = self._context, self._context.trainer, self._context.manager
        folder, began = manager.folders.owned(context.output_dir.root), time.perf_counter()
        if not self._policy.was_in_background:
            return False
        manager.begin_snapshot(overlap)
        background, captured = self._policy.same_as_last_time(), None
        with _ignoring_capture_errors():
            captured = self.capturer.capture(first_trained) if folder and background else None
        state = trainer.state
        wants_hooks, is_best = self._hooks.are_wanted(in_background=True), state.best_global_step == state.global_step
        reports = context.ranks.gather("captured", _Report(bool(captured), trainer.current_flos, is_best, wants_hooks))
        if not (captured and folder and all(report.has_captured for report in reports)):
            return False
        target = context.output_dir.root / f"checkpoint-{state.global_step}"
        flos = [report.flos for report in reports]
        # Stock adds up the ranks' counts in fp32, and takes a single process's as it is.
        state.total_flos += torch.tensor(flos, device="cpu").sum().item() if len(flos) > 1 else flos[0]
        trainer.current_flos = 0
        if reports[0].is_best:
            state.best_model_checkpoint = str(target)
        saved = captured.trainer_state
        saved.total_flos, saved.best_model_checkpoint = state.total_flos, state.best_model_checkpoint
        retention = retention_of(context)
        if any(report.wants_hooks for report in reports):
            self._hooks.prepare(target, state, folder.topology, retention, in_background=True)

        def fill(pending: PendingSave) -> None:
            pending.info, pending.retention = info, retention
            captured.add_to(pending)

        options = SaveOptions(model_on_every_disk=trainer.args.save_on_each_node, background=background)
        manager.save_captured(folder, target.name, fill, options, began)
        return True


@contextlib.contextmanager
def _ignoring_capture_errors() -> Iterator[None]:
    """Log and swallow an error. The step-by-step save that follows either avoids it or raises it on every rank."""
    try:
        yield
    except Exception as error:
        logger.info("The state could not be captured, so a save goes step by step: %r", error)
