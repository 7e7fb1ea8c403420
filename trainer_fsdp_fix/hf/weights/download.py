"""Downloads the weights of a model on the Hub, and no other large file of its repository."""

import glob
from pathlib import Path

import huggingface_hub
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME

from trainer_fsdp_fix.errors import NoCheckpointError
from trainer_fsdp_fix.formats.external.full_state_dict import files_in_index

# In the order in which `from_pretrained` prefers them.
_ENTRY_FILES = (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME)


def download_weights(name: str, revision: str | None) -> Path:
    """Return the folder in the Hub's cache that holds the weights. Shards are found by their index, not by name."""
    try:
        folder = _fetch(name, revision, [CONFIG_NAME, SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME])
        if not any((folder / entry).exists() for entry in _ENTRY_FILES[:2]):
            folder = _fetch(name, revision, [WEIGHTS_NAME, WEIGHTS_INDEX_NAME])
        entry = next((entry for entry in _ENTRY_FILES if (folder / entry).exists()), "")
        if entry.endswith(".index.json"):
            # A snapshot's folder is named after its commit. The branch may move on while the shards are downloaded.
            _fetch(name, folder.name, files_in_index(folder / entry))
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise NoCheckpointError(
            f"it is no folder or file on any node, and the Hub does not serve it: {cause}"
        ) from error
    return folder


def _fetch(name: str, revision: str | None, files: list[str]) -> Path:
    patterns = [glob.escape(file) for file in files]
    return Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns))
