"""What follows a trainer's finished checkpoint: `on_checkpoint_finished`, the push to the Hub and trackers' uploads."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

from transformers import TrainerCallback, TrainerState

from trainer_fsdp_fix.checkpoint.catalog.retention import Retention
from trainer_fsdp_fix.checkpoint.save.hook_queue import Hook, HookQueue
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import DiskTopology
from trainer_fsdp_fix.hf.patches import trackers
from trainer_fsdp_fix.hf.trainer import hub_push
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.hf.trainer.trainer_state import copy_of_state

_EVENT = "on_checkpoint_finished"
_TRACKERS_LANE = "trackers"


class CheckpointHooks:
    """Gives each save of one trainer its hooks. Every rank must call each method, unless it says otherwise.

    The push and the trackers' uploads become hooks only after a background save. After a save that blocks, they run
    where stock runs them.
    """

    def __init__(self, context: TrainerContext) -> None:
        self._context = context
        self._queue: HookQueue | None = None  # Made at the first save at which any rank needs it.
        self._postponed_trackers = contextlib.ExitStack()
        self._has_saved = self._prunes = False

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Surround `train()`, so that no hook outlasts it, however it ends."""
        try:
            yield
        except BaseException:
            if self._queue and (last := self._context.manager.last):
                self._queue.submit(last, self._context.ranks)  # An error in `on_save` has kept its hooks from starting.
                self._queue.wait_quietly()
            raise
        if self._queue:  # A callback may have saved in its `on_train_end`.
            self._queue.wait(self._context.ranks)

    @contextlib.contextmanager
    def scheduled(self) -> Iterator[None]:
        """Surround the training loop's save, if it makes one, and the calls of `on_save` that follow."""
        self._has_saved = False
        with self._postponed_trackers:
            yield
        if self._has_saved:
            self.keep_up()

    def are_wanted(self, *, in_background: bool) -> bool:
        """Return whether this rank has a hook for a save, or had one for an earlier save. It uses no collective."""
        has_uploads = in_background and self._uploaders()
        return bool(self._queue or self._listeners() or self._context.trainer.args.push_to_hub or has_uploads)

    def prepare(
        self, target: Path, state: TrainerState, topology: DiskTopology, retention: Retention, *, in_background: bool
    ) -> None:
        """Set up the hooks of a save whose content is complete, and that is about to be committed."""
        context, trainer = self._context, self._context.trainer
        self._postponed_trackers.close()
        if self._queue is None:
            if not any(context.ranks.gather_counts("has hooks", self.are_wanted(in_background=in_background))):
                return
            self._queue = HookQueue(context.manager.followers, context.manager.pins)
        hooks = []
        if in_background and hub_push.is_due(trainer, self._queue):
            push = (context, target, self._queue, copy.copy(trainer.args), copy_of_state(state))
            hooks.append(Hook("push_to_hub", _prepared(hub_push.postponed_push, *push), hub_push.LANE))
        if in_background and trainer.is_world_process_zero():
            for callback in self._uploaders():
                upload = _prepared(trackers.postponed_on_save, callback, *self._arguments(state))
                hooks.append(Hook(f"{type(callback).__name__}.on_save", upload, _TRACKERS_LANE))
                self._postponed_trackers.enter_context(trackers.without_on_save(callback))
        if topology.is_first_on_disk:
            for callback in self._listeners():
                call = functools.partial(getattr(callback, _EVENT), *self._arguments(state), checkpoint=target)
                hooks.append(Hook(f"{type(callback).__name__}.{_EVENT}", call))
        self._queue.expect(target.name, hooks, context.ranks)
        self._has_saved, self._prunes = True, not retention.keeps_all

    def after_blocking_save(self, target: Path) -> None:
        """Push a committed checkpoint. Also let earlier uploads of trackers end, since their `on_save` comes next."""
        if self._queue:
            self._queue.wait_for_lane(_TRACKERS_LANE, self._context.ranks)
            if self._context.trainer.args.push_to_hub:
                hub_push.push_now(self._context, target, self._queue)

    def keep_up(self) -> None:
        """After a save, raise the errors of hooks and wait for late ones. Outside training, wait for all of them."""
        if self._queue and self._context.trainer.is_in_train:
            self._queue.keep_up(self._context.ranks, may_wait=self._prunes)
        elif self._queue:
            self._queue.wait(self._context.ranks)

    def wait_for_postponed_push(self) -> None:
        """Wait until each push so far has filled the output folder and begun to upload. A rank may call it alone."""
        if self._queue and self._context.trainer.args.push_to_hub:
            self._context.manager.background.wait_locally()
            self._queue.wait_for_lane(hub_push.LANE, Ranks())

    def _listeners(self) -> list[TrainerCallback]:
        return [one for one in self._context.trainer.callback_handler.callbacks if hasattr(one, _EVENT)]

    def _uploaders(self) -> list[TrainerCallback]:
        callbacks = self._context.trainer.callback_handler.callbacks
        return [one for one in callbacks if trackers.classify(one) is trackers.OnSave.CAN_RUN_LATER]

    def _arguments(self, state: TrainerState) -> tuple[object, ...]:
        """Return `args`, `state` and `control` for a callback, as copies that training will not change."""
        trainer = self._context.trainer
        return copy.copy(trainer.args), copy_of_state(state), copy.copy(trainer.control)


def _prepared(prepare: Callable[..., Callable[[], object]], *arguments: object) -> Callable[[], object]:
    """Return the call that `prepare` makes. If it raises, return one that raises the same, so that the save goes on."""
    try:
        return prepare(*arguments)
    except Exception as error:
        return functools.partial(_raise, error)


def _raise(error: Exception) -> None:
    raise error
