"""Whether a save can go on in the background."""

from typing import Any

from transformers import TrainerCallback

from trainer_fsdp_fix.distributed import registry
from trainer_fsdp_fix.distributed.host_memory import host_memory
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.messages import logger, readable_size

# Snapshots may take this much of the memory that is free at the first save. The page cache needs the rest.
_MEMORY_SHARE = 0.5


def connection(context: TrainerContext) -> Ranks | None:
    """A collective: the connection for a save in the background, or `None` if this one has to block."""
    if context.config.async_save is False or not context.is_planned_save:
        return None
    ranks = context.ranks
    with ranks.together("choose how to save"):
        obstacle = _needs_folder(context) or (_may_need_folder(context) if context.config.async_save == "auto" else "")
        obstacle = next(filter(None, ranks.gather("obstacles", obstacle)), "")
        if not obstacle and context.config.async_save == "auto":
            context.lack_of_memory = (
                _lack_of_memory(context) if context.lack_of_memory is None else context.lack_of_memory
            )
            obstacle = context.lack_of_memory
    choice = f"Saves block, because {obstacle}." if obstacle else "Saves go on in the background."
    if choice != context.way_of_saving and ranks.is_main:
        (logger.warning if obstacle and context.config.async_save is True else logger.info)(choice)
    context.way_of_saving = choice
    if obstacle:
        return None
    background = registry.job_ranks(context.config.timeout, "background")
    if not context.saver.is_pending:
        background.barrier("connect")  # Connecting reads the environment and the store, which a thread must not.
    return background


def _needs_folder(context: TrainerContext) -> str:
    if context.trainer.args.push_to_hub:
        return "push_to_hub uploads each checkpoint at once"
    readers = (type(one).__name__ for one in context.trainer.callback_handler.callbacks if _reads_on_save(one))
    return next((f"{name}.on_save needs the finished folder" for name in readers), "")


def _reads_on_save(callback: Any) -> bool:
    own = getattr(callback.on_save, "__func__", None) is not TrainerCallback.on_save
    return own and not compat.uploads_nothing(callback)


def _may_need_folder(context: TrainerContext) -> str:
    if name := context.overridden_save_method():
        return f"the script's {name} may need the folder at once (if it does not, set async_save=True)"
    return ""


def _lack_of_memory(context: TrainerContext) -> str:
    model = context.model()
    tensors = [weight.data for weight in model.to_keep(context.files_cache.of(model, context.ranks).sources)]
    if not context.trainer.args.save_only_model and (live := context.optimizer()).is_elementwise():
        tensors += [shard.data for shard in live.shards("optimizer")]
    reports = context.ranks.gather(
        "memory", (context.ranks.host, sum(tensor.nbytes for tensor in tensors), host_memory().available)
    )
    needs: dict[str, int] = {}
    for host, size, available in reports:
        needs[host] = needs.get(host, 0) + size
        if needs[host] > _MEMORY_SHARE * available:
            total = readable_size(sum(size for other, size, _ in reports if other == host))
            return f"snapshots would take {total} on {host}, which has {readable_size(available)} free"
    return ""
