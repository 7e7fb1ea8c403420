"""Whether a save can go on in the background."""

from typing import Any

from transformers import TrainerCallback

from trainer_fsdp_fix.distributed import registry
from trainer_fsdp_fix.distributed.host_memory import host_memory
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.trainer.context import Run
from trainer_fsdp_fix.messages import logger, readable_size

# Snapshots may take this much of the memory that is free at the first save. The page cache needs the rest.
_MEMORY_SHARE = 0.5


def connection(run: Run) -> Ranks | None:
    """A collective: the connection for a save in the background, or `None` if this one has to block."""
    if run.config.async_save is False or not run.is_planned_save:
        return None
    ranks = run.ranks
    with ranks.together("choose how to save"):
        obstacle = _needs_folder(run) or (_may_need_folder(run) if run.config.async_save == "auto" else "")
        obstacle = next(filter(None, ranks.gather("obstacles", obstacle)), "")
        if not obstacle and run.config.async_save == "auto":
            run.lack_of_memory = _lack_of_memory(run) if run.lack_of_memory is None else run.lack_of_memory
            obstacle = run.lack_of_memory
    choice = f"Saves block, because {obstacle}." if obstacle else "Saves go on in the background."
    if choice != run.way_of_saving and ranks.is_main:
        (logger.warning if obstacle and run.config.async_save is True else logger.info)(choice)
    run.way_of_saving = choice
    if obstacle:
        return None
    background = registry.job_ranks(run.config.timeout, "background")
    if not run.saver.in_flight:
        background.barrier("connect")  # Connecting reads the environment and the store, which a thread must not.
    return background


def _needs_folder(run: Run) -> str:
    if run.trainer.args.push_to_hub:
        return "push_to_hub uploads each checkpoint at once"
    readers = (type(one).__name__ for one in run.trainer.callback_handler.callbacks if _reads_on_save(one))
    return next((f"{name}.on_save needs the finished folder" for name in readers), "")


def _reads_on_save(callback: Any) -> bool:
    own = getattr(callback.on_save, "__func__", None) is not TrainerCallback.on_save
    return own and not compat.uploads_nothing(callback)


def _may_need_folder(run: Run) -> str:
    if name := run.overridden_save_method():
        return f"the script's {name} may need the folder at once (if it does not, set async_save=True)"
    return ""


def _lack_of_memory(run: Run) -> str:
    model = run.model()
    tensors = [weight.data for weight in model.to_keep(run.layouts.of(model, run.ranks).sources)]
    if not run.trainer.args.save_only_model and (live := run.optimizer()).is_elementwise():
        tensors += [piece.data for piece in live.pieces("optimizer")]
    reports = run.ranks.gather(
        "memory", (run.ranks.host, sum(tensor.nbytes for tensor in tensors), host_memory().available)
    )
    needs: dict[str, int] = {}
    for host, size, available in reports:
        needs[host] = needs.get(host, 0) + size
        if needs[host] > _MEMORY_SHARE * available:
            total = readable_size(sum(size for other, size, _ in reports if other == host))
            return f"snapshots would take {total} on {host}, which has {readable_size(available)} free"
    return ""
