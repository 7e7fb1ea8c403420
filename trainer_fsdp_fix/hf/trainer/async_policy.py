"""Decides whether a scheduled save can go on in the background, or has to block training."""

from collections import Counter

from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.checkpoint.state import optimizer_per_rank
from trainer_fsdp_fix.distributed import registry
from trainer_fsdp_fix.distributed.host_memory import host_memory
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.hf.patches import trackers
from trainer_fsdp_fix.hf.patches.trainer_instance import has_own_on_save
from trainer_fsdp_fix.hf.trainer import hub_push
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.messages import announce, readable_size
from trainer_fsdp_fix.sharding.names import OPTIMIZER

# Snapshots may take this much of the memory that is free when they are allocated. The page cache needs the rest.
_MEMORY_SHARE = 0.5


class AsyncPolicy:
    """Applies the setting `async_save` to the saves of one trainer, and logs its decision whenever that changes."""

    def __init__(self, context: TrainerContext) -> None:
        self._context = context
        self._announced: str | None = None
        self._memory_is_measured = False
        self._lack_of_memory: str | None = None
        self._last_choice: Ranks | None = None

    def describe(self) -> str:
        """Return how the first save will be made, if memory allows. Every rank must call it."""
        blocks = self._context.config.async_save is False
        reason = "async_save is off" if blocks else self._reason_to_block(measures_memory=False)
        self._announced = _sentence(reason)
        return self._announced

    def background_ranks(self) -> Ranks | None:
        """Return the connection for a save in the background, or `None` to block. Every rank must call it."""
        context = self._context
        if context.config.async_save is False:
            return None
        reason = self._reason_to_block(measures_memory=True)
        self._log(reason)
        self._last_choice = None
        if reason:
            return None
        background = registry.job_ranks(context.config.timeout, "background")
        if not context.manager.background.is_pending:
            background.barrier("connect")  # Connecting reads the environment and the store, which a thread must not.
        self._last_choice = background
        return background

    @property
    def was_in_background(self) -> bool:
        """Whether the last call of `background_ranks` chose the background. It is the same on all ranks."""
        return self._last_choice is not None

    def same_as_last_time(self) -> Ranks | None:
        """Return the last result of `background_ranks`, or `None` if this rank now has to block. No collective."""
        return None if self._last_choice is None or self._own_reason() else self._last_choice

    def _own_reason(self) -> str | None:
        context = self._context
        reason = _who_needs_the_folder(context)
        if reason is None and context.config.async_save == "auto" and (method := _who_may_need_the_folder(context)):
            return f"{method} may need the folder at once (if it does not, set async_save=True)"
        return reason

    def _reason_to_block(self, *, measures_memory: bool) -> str | None:
        """Return the first reason that any rank has. `async_save=True` overrules those that are only precautions."""
        context = self._context
        is_cautious = context.config.async_save == "auto"
        with context.ranks.together("choose how to save"):
            reason = next(filter(None, context.ranks.gather("obstacles", self._own_reason())), None)
            if reason or not is_cautious:
                return reason
            if measures_memory and not self._memory_is_measured:  # Later, the snapshots would count as used.
                self._lack_of_memory, self._memory_is_measured = _lack_of_memory(context), True
            return self._lack_of_memory

    def _log(self, reason: str | None) -> None:
        message = _sentence(reason)
        if message != self._announced and self._context.ranks.is_main:
            announce(message)
        self._announced = message


def _sentence(reason: str | None) -> str:
    return f"Saves block, because {reason}." if reason else "Saves go on in the background."


def _who_needs_the_folder(context: TrainerContext) -> str | None:
    """Return why saves must block, if some code reads each checkpoint as soon as the loop has saved it."""
    if context.trainer.args.push_to_hub and hub_push.has_own_push(context):
        return "the script's _push_from_checkpoint needs the finished folder"
    for callback in context.trainer.callback_handler.callbacks:
        if has_own_on_save(callback) and trackers.classify(callback) is trackers.OnSave.NEEDS_FOLDER_NOW:
            return f"{type(callback).__name__}.on_save needs the finished folder"
    return None


def _who_may_need_the_folder(context: TrainerContext) -> str | None:
    """Name code of the script that runs during each save, and that stock would give a finished folder."""
    if method := context.overridden_save_method():
        return f"the script's {method}"
    if callback := hub_push.callback_before_push(context.trainer):
        return f"{callback}.on_push_begin"
    return None


def _lack_of_memory(context: TrainerContext) -> str | None:
    """Return why saves must block, if some host has too little memory for its snapshots. Every rank must call it."""
    reports = context.ranks.gather("memory", (context.ranks.host, _snapshot_size(context), host_memory().available))
    needed: Counter[str] = Counter()
    for host, size, _ in reports:
        needed[host] += size
    for host, _, available in reports:
        if needed[host] > _MEMORY_SHARE * available:
            total, free = readable_size(needed[host]), readable_size(available)
            return f"snapshots would take {total} on {host}, which has {free} free"
    return None


def _snapshot_size(context: TrainerContext) -> int:
    model = context.model()
    tensors = [weight.data for weight in model.to_keep(context.files_cache.of(model, context.ranks).sources)]
    if not context.trainer.args.save_only_model:
        if (live := context.optimizer()).is_elementwise():
            tensors += [shard.data for shard in live.shards(OPTIMIZER)]
        else:
            tensors += optimizer_per_rank.tensors_of(live)
        tensors += [one.data for module in context.registry.models().values() for one in backend_of(module).weights()]
    return sum(tensor.nbytes for tensor in tensors)
