"""Downloads the weights of a model on the Hub, and no other large file of its repository."""

import glob
from pathlib import Path

import huggingface_hub

from trainer_fsdp_fix.errors import NoCheckpointError
from trainer_fsdp_fix.formats.external.full_state_dict import files_in_index
from trainer_fsdp_fix.formats.filenames import CONFIG, MODEL_ENTRY_FILES, MODEL_FILE, MODEL_INDEX

# An entry file is the one that a load starts from: all the weights, or an index of the files that hold them.
_SAFETENSORS_ENTRY_FILES = [MODEL_FILE, MODEL_INDEX]
_PICKLE_ENTRY_FILES = [name for name in MODEL_ENTRY_FILES if name not in _SAFETENSORS_ENTRY_FILES]


def download_weights(name: str, revision: str | None) -> Path:
    """Download a model's config and weights, and return their folder in the Hub's cache.

    Pickled weights are fetched only if there are no safetensors. An index decides which other files are fetched.

    Raises:
        NoCheckpointError: The Hub has no such model or cannot be reached, and the cache does not have it either.
    """
    try:
        folder = _download(name, revision, [CONFIG, *_SAFETENSORS_ENTRY_FILES])
        if not any((folder / file).exists() for file in _SAFETENSORS_ENTRY_FILES):
            folder = _download(name, revision, _PICKLE_ENTRY_FILES)
        entry_file = next((file for file in MODEL_ENTRY_FILES if (folder / file).exists()), None)
        if entry_file is not None and entry_file.endswith(".index.json"):
            commit = folder.name  # Not `revision`: a branch may have moved on since the index was downloaded.
            _download(name, commit, files_in_index(folder / entry_file))
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise NoCheckpointError(
            f"it is no folder or file on any node, and the Hub does not serve it: {cause}"
        ) from error
    return folder


def _download(name: str, revision: str | None, files: list[str]) -> Path:
    """Download those of `files` that the repository has, and return their folder, which is named after the commit."""
    # transformers' `cached_files` makes the same call without escaping, and so misses a file such as `part [1].bin`.
    patterns = [glob.escape(file) for file in files]
    return Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns))
