"""Distinguishes a checkpoint whose optimizer state was deleted on purpose from a damaged one."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from trainer_fsdp_fix.formats.filenames import optimizer_metadata
from trainer_fsdp_fix.formats.manifest import Manifest, Summary
from trainer_fsdp_fix.sharding.names import is_optimizer

THINNED = "thinned"
"""The key in a manifest's `info` which says that the optimizer's state has been taken out."""

_OPTIMIZER = re.compile(r"optimizer(_\d+)?(/.+|\.pt|\.bin)")
_MASTER_WEIGHTS = re.compile(r"[^/]+_state/masters-\d+\.safetensors")
_SMALL_STATE = re.compile(r"(rng|loop)/rank-\d+\.pt|(scheduler|scaler)\.pt|rng_state(_\d+)?\.pth")


def is_optimizer_file(path: str) -> bool:
    """Return whether a file holds an optimizer's state, which includes ZeRO's master weights."""
    return bool(_OPTIMIZER.fullmatch(path) or _MASTER_WEIGHTS.fullmatch(path))


def is_training_state(path: str) -> bool:
    """Return whether a file is needed only to go on exactly with the same optimizer."""
    return is_optimizer_file(path) or bool(_SMALL_STATE.fullmatch(path))


def was_removed(
    summary: Summary, listed: Iterable[str], lost: Collection[str], on_each_disk: Sequence[Collection[str]]
) -> bool:
    """Return whether an optimizer has been deleted and the rest is whole. A single missing shard is damage instead.

    Args:
        listed: The files in the manifest.
        lost: Those that have no good copy.
        on_each_disk: The files that exist, good or not, on each disk that has the checkpoint.
    """
    if not lost or not all(map(is_training_state, lost)):
        return False
    if summary.info.get(THINNED):
        return True
    by_optimizer = defaultdict(set)
    for path in filter(_OPTIMIZER.fullmatch, listed):
        by_optimizer[path.partition("/")[0]].add(path)
    for name, paths in by_optimizer.items():
        if paths.isdisjoint(lost):
            continue
        shards = (paths - {optimizer_metadata(name)}) or paths
        is_gone_from_all = all(shards.isdisjoint(found) for found in on_each_disk)
        # Every disk gets the metadata. One that lacks it too has had the optimizer's folder deleted.
        is_gone_from_one = len(paths) > 1 and any(paths.isdisjoint(found) for found in on_each_disk)
        if is_gone_from_all or is_gone_from_one:
            return True
    return False


def without_optimizer(record: Manifest, lost: Collection[str] = ()) -> Manifest:
    """Return a manifest without its optimizers, and without the small files of training state that are `lost`."""
    files = {path: entry for path, entry in record.files.items() if not is_optimizer_file(path) and path not in lost}
    tensors = {
        key: tensor
        for key, tensor in record.tensors.items()
        if not is_optimizer(key.item) and not any(is_optimizer_file(e.file.replace("*", "0")) for e in tensor.extents)
    }
    owners = [item for item in record.info.get("owners", ()) if not is_optimizer(item)]
    return dataclasses.replace(
        record, files=files, tensors=tensors, info={**record.info, "owners": owners, THINNED: True}
    )
