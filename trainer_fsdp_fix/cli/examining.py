"""Examines a checkpoint for `inspect`, `verify` and `export`, with the model in its config as the judge of shapes."""

from pathlib import Path

from trainer_fsdp_fix.checkpoint import offline
from trainer_fsdp_fix.storage.foreign.slices import SliceFinder, likely_slices

# The checkpoints of a run share one config, and building its model takes longer than reading their headers.
_finders: dict[bytes, SliceFinder] = {}


def examine(name: str, sources: list[Path], *, checksums: bool) -> offline.Found:
    """Find out what state a checkpoint is in. Imports transformers only for one that another program wrote."""
    return offline.examine(name, sources, checksums=checksums, slice_finder=_slice_finder)


def _slice_finder(config: Path) -> SliceFinder:
    from trainer_fsdp_fix.hf.slices import finder_for_config

    try:
        text = config.read_bytes()
    except OSError:
        return likely_slices
    if text not in _finders:
        _finders[text] = finder_for_config(config)
    return _finders[text]


def exit_status(with_problems: list[offline.Found]) -> int:
    """1 for damage. A newer format is not damage, but this release is the wrong tool for it: 2."""
    if not with_problems:
        return 0
    return 2 if all(found.is_newer for found in with_problems) else 1
