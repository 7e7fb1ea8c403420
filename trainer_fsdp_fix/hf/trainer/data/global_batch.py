"""Keeps the global batch of a resumed run by rescaling gradient accumulation, or warns that it has changed."""

from typing import Any, NamedTuple

from transformers import Trainer

from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.trainer.data.pipeline import Pipeline
from trainer_fsdp_fix.messages import listing, logger


class Rescaled(NamedTuple):
    """What `keep_global_batch` has changed. As text, it is a clause for a log line."""

    global_batch: int
    asked: int
    """The `gradient_accumulation_steps` of the script."""
    accumulation: int

    def __str__(self) -> str:
        return (
            f"gradient_accumulation_steps is {self.accumulation} instead of {self.asked}, to keep the global batch "
            f"of {self.global_batch}"
        )


def splits_batches(trainer: Trainer) -> bool:
    """Return whether the ranks share one batch of `per_device_train_batch_size`, instead of having one each."""
    return bool(trainer.accelerator.split_batches)


def data_parallel_size(trainer: Trainer) -> int:
    """Return the data-parallel size: the ranks that share a batch count as one."""
    return trainer.args.world_size // compat.ranks_per_batch(trainer.accelerator)


def replicas(trainer: Trainer) -> int:
    """Return how many different batches of `per_device_train_batch_size` the job takes in one forward pass."""
    per_replica = compat.per_device_batch(trainer) * trainer.args.gradient_accumulation_steps
    return 1 if splits_batches(trainer) else trainer.get_total_train_batch_size(trainer.args) // per_replica


def refuse_wrong_dispatch(trainer: Trainer, pipeline: Pipeline) -> None:
    """Raise if rank 0 would deal out the batches without regard to which ranks have to share one."""
    tensor_parallel_size, context_parallel_size = compat.parallel_sizes(trainer.accelerator)
    if pipeline.dispatches and (context_parallel_size > 1 or 1 < tensor_parallel_size < trainer.args.world_size):
        raise UnsupportedSetupError(
            "accelerate cannot dispatch batches from rank 0, as it does for an IterableDataset, under this "
            "parallelism: the wrong ranks would get the same batch. Set accelerator_config={'dispatch_batches': False}."
        )


def generation_batch(trainer: Trainer) -> int | None:
    """Return the samples in a rollout of TRL's online trainers, whose own figure counts each once for each rank."""
    size = getattr(trainer.args, "generation_batch_size", None)
    return size // compat.ranks_per_batch(trainer.accelerator) if size else None


class SavedBatch:
    """The global batch of a checkpoint, against that of the trainer that resumes it.

    Args:
        size: The checkpoint's global batch, if it is known.
        generation_batch: The result of `generation_batch` at the save.

    Attributes:
        rescaled: What `keep` has changed, if anything.
    """

    def __init__(self, trainer: Trainer, size: int | None, generation_batch: int | None) -> None:
        self._trainer, self._size, self._generation_batch = trainer, size, generation_batch
        self._asked = trainer.args.gradient_accumulation_steps
        self.rescaled: Rescaled | None = None

    def keep(self, per_device: int) -> int:
        """Set the accumulation that gives the saved global batch, and return the batch size per device to use.

        That is `per_device`, unless `auto_find_batch_size` allows a smaller one and only a smaller one fits.

        Raises:
            UnsupportedSetupError: If no `gradient_accumulation_steps` gives the saved global batch.
        """
        trainer, args, wanted, count = self._trainer, self._trainer.args, self._size, replicas(self._trainer)
        if not wanted:
            if trainer.is_world_process_zero():
                logger.warning(
                    "keep_global_batch has no effect: the checkpoint does not say what its global batch was."
                )
            return per_device
        if args.auto_find_batch_size and wanted % count == 0:
            per_device = _largest_divisor(wanted // count, per_device)
        if wanted % (per_device * count):
            raise UnsupportedSetupError(_refusal(wanted, per_device, count) + self._about_ranks())
        accumulation = wanted // (per_device * count)
        if accumulation != args.gradient_accumulation_steps:
            self._keep_generation_batch(wanted, per_device * count)
            compat.set_accumulation(trainer, accumulation)
        self.rescaled = None if accumulation == self._asked else Rescaled(wanted, self._asked, accumulation)
        return per_device

    def warn_if_changed(self) -> None:
        """Warn if the global batch is not the saved one, and name the settings that restore it."""
        per_device, count = compat.per_device_batch(self._trainer), replicas(self._trainer)
        now = per_device * count * self._trainer.args.gradient_accumulation_steps
        if self._size and self._size != now:
            logger.warning(
                "The global batch size was %d and is now %d, so this run will differ from the one that was saved. %s",
                self._size,
                now,
                batch_advice(self._size, per_device, count) + self._about_ranks(),
            )

    def _about_ranks(self) -> str:
        """Return a sentence to go after advice that counts ranks, if several of them share each batch."""
        sharing = compat.ranks_per_batch(self._trainer.accelerator)
        return f" The {sharing} ranks that share a batch count as one here." if sharing > 1 else ""

    def _keep_generation_batch(self, global_batch: int, per_pass: int) -> None:
        """Correct the two values that the configs of GRPO and RLOO derive from the ranks and the accumulation."""
        args: Any = self._trainer.args
        if not (getattr(args, "steps_per_generation", None) and getattr(args, "generation_batch_size", None)):
            return
        has_default = args.steps_per_generation == args.gradient_accumulation_steps
        size = self._generation_batch or (global_batch if has_default else generation_batch(self._trainer))
        assert size
        if size % per_pass:
            raise UnsupportedSetupError(
                f"keep_global_batch cannot keep the generation batch of {size}: the ranks take {per_pass} samples at a "
                "time. Choose a number of ranks and a per_device_train_batch_size whose product divides it."
            )
        args.generation_batch_size = size * compat.ranks_per_batch(self._trainer.accelerator)
        args.steps_per_generation = size // per_pass


def batch_advice(wanted: int, per_device: int, replicas: int) -> str:
    """Name the settings that give a global batch of `wanted`, with no larger batch on a device than now."""
    if wanted % replicas:
        return f"No setting gives {wanted} on {replicas} ranks: use a number of ranks that divides it."
    share = wanted // replicas
    size = _largest_divisor(share, per_device)
    also = "" if size == per_device else f"per_device_train_batch_size={size} and "
    return f"Set {also}gradient_accumulation_steps={share // size} to restore it."


def _refusal(wanted: int, per_device: int, count: int) -> str:
    size = _largest_divisor(wanted, per_device)
    counts = [ranks for ranks in range(1, wanted // size + 1) if wanted // size % ranks == 0]
    remedies = [f"With per_device_train_batch_size={size}, these numbers of ranks fit: {listing(counts, 32)}."]
    if wanted % count == 0:
        size = _largest_divisor(wanted // count, per_device)
        remedies.append(f"On {count} ranks, per_device_train_batch_size={size} fits.")
    return (
        f"keep_global_batch cannot keep the global batch of {wanted}: it is no multiple of {count} ranks times "
        f"{per_device} samples. {' '.join(remedies)} To train with another global batch, turn keep_global_batch off."
    )


def _largest_divisor(number: int, limit: int) -> int:
    return max(size for size in range(1, limit + 1) if number % size == 0)
