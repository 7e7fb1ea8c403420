"""Stores Python state that may differ by rank: rank 0 always has a file, and another rank only if its state differs."""

from trainer_fsdp_fix.checkpoint.load.source import CheckpointSource
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.formats import safe_pickle
from trainer_fsdp_fix.formats.filenames import for_rank


def needs_file(state: object, what: str, ranks: Ranks) -> bool:
    """Return whether this rank has to write its state. `what` names the state in errors. Every rank must call it."""
    digest = safe_pickle.fingerprint(state, what) if ranks.size > 1 else None
    differs = ranks.broadcast("state digest", digest) != digest
    return ranks.is_main or differs


def file_of(source: CheckpointSource, pattern: str, rank: int) -> str:
    """Return the file with the state that `rank` had in the run that saved."""
    own = for_rank(pattern, rank)
    return own if own in source.files else for_rank(pattern, 0)


def file_to_load(source: CheckpointSource, pattern: str) -> str:
    """Return the file with this rank's own state, or with that of its `counterpart` if the ranks have changed."""
    return file_of(source, pattern, source.counterpart)


def loses_differences(source: CheckpointSource, pattern: str) -> bool:
    """Return whether the ranks' states differed, and `file_to_load` no longer gives each its own."""
    differed = any(for_rank(pattern, rank) in source.files for rank in range(1, source.info.ranks))
    return differed and not source.has_same_ranks


def describe_loss(source: CheckpointSource) -> str:
    """Return the sentence of a warning that says whose state the ranks get, if `loses_differences`."""
    if source.ranks_per_batch == source.info.ranks_per_batch != 1:
        return "On this number of ranks, all groups that share a batch get the first group's."
    return "On this number of ranks, all get rank 0's."
