"""`Pipeline`: the parts of a training loader, whether or not accelerate has prepared it."""

from typing import Any

from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, DataLoaderShard, IterableDatasetShard
from torch.utils.data import DataLoader, IterableDataset

from trainer_fsdp_fix.checkpoint.state.registered import has_state_dict


def unsharded(dataset: Any) -> Any:
    """Return a dataset without the wrapper that gives each rank its part of a stream."""
    return dataset.dataset if isinstance(dataset, IterableDatasetShard) else dataset


class Pipeline:
    """Describes the loader of the training loop.

    Attributes:
        ranks: The data-parallel size.
        is_prepared: Whether it is accelerate's, which reads one batch ahead.
        base: The loader that makes the batches: the one inside accelerate's, or else the loader itself.
        dispatches: Whether rank 0 reads the batches of all ranks.
        readers: How many data-parallel ranks read from the dataset.
        reads_per_batch: How many of `base`'s batches a reading rank takes for each one that the loop gets.
    """

    def __init__(self, loader: Any, ranks: int) -> None:
        iterate = getattr(type(loader), "__iter__", None)
        self.loader, self.ranks = loader, ranks
        self.dispatches = iterate is DataLoaderDispatcher.__iter__
        self.is_prepared = self.dispatches or iterate is DataLoaderShard.__iter__
        self.base = loader.base_dataloader if self.is_prepared else loader
        self.readers = 1 if self.dispatches else ranks
        self.reads_per_batch = ranks if self.dispatches and not loader.split_batches else 1
        self.dataset = unsharded(getattr(self.base, "dataset", None))
        self.is_torch_loader = isinstance(self.base, DataLoader)
        self.is_stream = isinstance(self.dataset, IterableDataset) or not self.is_torch_loader
        self.batch_size: int | None = getattr(
            self.base if self.batch_sampler is None else self.batch_sampler, "batch_size", None
        )
        self.workers: int = getattr(self.base, "num_workers", 0)
        self.keeps_workers = bool(self.workers and getattr(self.base, "persistent_workers", False))

    @property
    def can_hook_workers(self) -> bool:
        """Whether there are workers, and we make the iterator that starts them. torchdata has its own hooks."""
        return bool(self.workers) and self.is_prepared and not has_state_dict(self.base)

    @property
    def indices_attribute(self) -> str:
        """The attribute of `base` that yields what to fetch for each batch."""
        return "sampler" if self.base.batch_sampler is None else "batch_sampler"

    @property
    def batch_sampler(self) -> Any:
        """The batch sampler as the script made it, or `None`."""
        sampler = getattr(self.base, "batch_sampler", None)
        sampler = getattr(sampler, "unwrapped", sampler)
        return sampler.batch_sampler if isinstance(sampler, BatchSamplerShard) else sampler

    @property
    def sampler(self) -> Any:
        """The sampler that gives the order of an epoch, or `None`."""
        return getattr(self.base if self.batch_sampler is None else self.batch_sampler, "sampler", None)

    def parts(self) -> dict[str, Any]:
        """Return the objects that may own generators, under names that are the same on any number of ranks."""
        return {
            "generator": getattr(self.loader, "generator", None),
            "sampler": self.sampler,
            "dataset": self.dataset,
            "collator": getattr(self.base, "collate_fn", None),
            "batch_sampler": self.batch_sampler,
            "loader": None if self.is_torch_loader else self.loader,
        }
