"""Examines a checkpoint for `inspect`, `verify` and `export`, with the model in its config as the judge of shapes."""

from pathlib import Path

from trainer_fsdp_fix.formats.external.flat_slices import SliceFinder, likely_slices
from trainer_fsdp_fix.tools import inspection

# The checkpoints of a run share one config, and building its model takes longer than reading their headers.
_finders: dict[bytes, SliceFinder] = {}


def examine(name: str, sources: list[Path], *, checksums: bool) -> inspection.Found:
    """Find out what state a checkpoint is in. Imports transformers only for one that another program wrote."""
    return inspection.examine(name, sources, checksums=checksums, slice_finder=_slice_finder)


def _slice_finder(config: Path) -> SliceFinder:
    from trainer_fsdp_fix.hf.weights.expected_shapes import finder_for_config

    try:
        text = config.read_bytes()
    except OSError:
        return likely_slices
    if text not in _finders:
        _finders[text] = finder_for_config(config)
    return _finders[text]
