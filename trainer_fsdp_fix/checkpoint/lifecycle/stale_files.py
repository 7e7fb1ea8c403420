"""Decides which of a folder's files are stale when new ones arrive: those that would be loaded with them or instead."""

import contextlib
import posixpath
import re
from collections.abc import Collection, Iterator
from enum import Enum, auto
from pathlib import Path

from trainer_fsdp_fix.formats.filenames import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    MODEL_ENTRY_FILES,
    NON_ADAPTER_FILE,
    TRAINER_STATE,
)
from trainer_fsdp_fix.formats.manifest import Summary
from trainer_fsdp_fix.messages import logger
from trainer_fsdp_fix.storage import files

_MODEL = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
# Weights and training state, as this package or stock Trainer names them.
_STATE = re.compile(
    r"\.?fsdp_safe|(model(_\d+)?_state|optimizer(_\d+)?|rng|loop|global_step\d+|pytorch_model\w*)/|latest$"
    r"|(adapter_|pytorch_)?model(_fsdp|-\d+-of-\d+)?\.(safetensors|bin)|non_adapter_weights\.safetensors"
    r"|(optimizer|scheduler|scaler|rng_state(_\d+)?)\.(pt|bin)"
)
# What transformers and PEFT write beside weights, and `from_pretrained` reads.
_DESCRIPTION = re.compile(
    r"([^/]+/)?(adapter_config\.json|adapter_model\.\w+)|(\w+_)?config\.json|README\.md|trainer_state\.json"
    r"|training_args\.bin|(tokenizer|vocab|chat_template|spiece|sentencepiece)\.[\w.]+|additional_chat_templates/.*"
    r"|merges\.txt|special_tokens_map\.json|added_tokens\.json"
)


class Supersedes(Enum):
    """What new files take the place of. Each member includes those above it."""

    WEIGHTS = auto()
    """The files of an earlier model or adapter. An old `model.safetensors` would be loaded before numbered files."""
    OUR_CHECKPOINT = auto()
    """The files that the folder's manifest lists."""
    ANY_CHECKPOINT = auto()
    """The files that have the names of a checkpoint's, whichever program wrote them."""


def stale_files(folder: Path, new: Collection[str], supersedes: Supersedes, old: Summary | None) -> set[str]:
    """Return the files in `folder` that the `new` ones supersede without overwriting them. `old` is its manifest."""
    stale = _earlier_weights(folder, new)
    if old and supersedes is not Supersedes.WEIGHTS:
        stale.update(old.files)
    if supersedes is Supersedes.ANY_CHECKPOINT:
        # In a finished checkpoint, configs and tokenizer files describe the earlier model. In any other folder, a
        # callback has put them there for the new one.
        was_finished = old is not None or (folder / TRAINER_STATE).exists()
        for path in files.walk(folder):
            if _STATE.match(path) or (was_finished and _DESCRIPTION.fullmatch(path)):
                stale.add(path)
    return stale.difference(new)


def hides_adapter(new: Collection[str]) -> bool:
    """Return whether the `new` files are a whole model, to which no earlier adapter in their folder must be applied."""
    return ADAPTER_CONFIG not in new and any(name in new for name in MODEL_ENTRY_FILES)


def separate_model_from_adapter(folder: Path, new: Collection[str]) -> None:
    """Disable an old adapter beside a new model, or warn of an old model beside a new adapter.

    `from_pretrained` combines a model and an adapter that share a folder, even if they come from different runs.
    """
    if hides_adapter(new):
        _rename_to_old(folder / ADAPTER_CONFIG)
    elif ADAPTER_CONFIG in new and any((folder / name).exists() and name not in new for name in MODEL_ENTRY_FILES):
        logger.warning(
            "%s also holds a whole model, which from_pretrained will take as the base of the adapter. If that is "
            "another run's model, save the adapter to a folder of its own.",
            folder,
        )


@contextlib.contextmanager
def saving_in_place(folder: Path) -> Iterator[None]:
    """Let the script's own code write a model into `folder`, then rename what would be loaded instead of that model.

    Only file times tell old from new here, which is no proof, so no weights of a model or an adapter are deleted.
    """
    watched = (*MODEL_ENTRY_FILES, *ADAPTER_FILES, ADAPTER_CONFIG, NON_ADAPTER_FILE)
    before = {name: files.stamp(folder / name) for name in watched if (folder / name).exists()}
    yield
    new = {name for name in watched if (folder / name).exists() and files.stamp(folder / name) != before.get(name)}
    for by_priority in (MODEL_ENTRY_FILES, ADAPTER_FILES):
        first_new = next((index for index, name in enumerate(by_priority) if name in new), 0)
        for name in by_priority[:first_new]:
            _rename_to_old(folder / name)
    if new.intersection(ADAPTER_FILES) and NON_ADAPTER_FILE not in new:
        (folder / NON_ADAPTER_FILE).unlink(missing_ok=True)
    separate_model_from_adapter(folder, new)


def _earlier_weights(folder: Path, new: Collection[str]) -> set[str]:
    """Return the files of a model that lie beside a new model, and those of an adapter beside a new adapter."""
    found = set()
    for path in new:
        home, name = posixpath.split(path)
        if _MODEL.fullmatch(name):
            earlier = [file.name for file in (folder / home).glob("model*") if _MODEL.fullmatch(file.name)]
        elif name in ADAPTER_FILES:
            earlier = [other for other in (*ADAPTER_FILES, NON_ADAPTER_FILE) if (folder / home / other).exists()]
        else:
            continue
        found |= {posixpath.join(home, other) for other in earlier}
    return found


def _rename_to_old(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        kept = path.replace(f"{path}.old")
        logger.warning("from_pretrained would use the earlier %s with the new model, so it is now %s.", path, kept.name)
