"""Examines a checkpoint for `inspect`, `verify` and `export`, comparing its shapes with those of its `config.json`.

Another program's checkpoint may hold one rank's flat slice where a whole matrix belongs. Only the model tells for sure.
"""

from pathlib import Path

from trainer_fsdp_fix.formats.external.flat_slices import SliceFinder, likely_slices
from trainer_fsdp_fix.tools import inspection, store_inspection
from trainer_fsdp_fix.tools.discovery import AnyCandidate
from trainer_fsdp_fix.tools.store_discovery import StoredCandidate

# By the bytes of the config. A run's checkpoints share one, and building its model is slower than reading headers.
_finders: dict[bytes, SliceFinder] = {}


def examine(candidate: AnyCandidate, *, checksums: bool, values: bool = False) -> inspection.Found | None:
    """Find out what state a checkpoint is in. transformers is imported only for one that another program wrote."""
    if isinstance(candidate, StoredCandidate):
        return store_inspection.examine(candidate, store_inspection.Reading(checksums, values))
    return inspection.examine(candidate, checksums=checksums, values=values, slice_finder=_slice_finder)


def _slice_finder(config: Path) -> SliceFinder:
    from trainer_fsdp_fix.hf.weights.expected_shapes import finder_for_config

    try:
        text = config.read_bytes()
    except OSError:
        return likely_slices
    if text not in _finders:
        _finders[text] = finder_for_config(config)
    return _finders[text]
