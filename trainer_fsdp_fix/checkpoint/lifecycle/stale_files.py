"""The files that must not stay beside a newly saved model, because they would change what `from_pretrained` loads."""

import contextlib
import posixpath
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from trainer_fsdp_fix.formats.filenames import ADAPTER_FILES, NON_ADAPTER_FILE
from trainer_fsdp_fix.messages import logger

_MODEL = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
ADAPTER_CONFIG = "adapter_config.json"
# The files that `from_pretrained` looks for, in its order.
_MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# Weights and training state, ours or stock's.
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


def replaced_weights(folder: Path, new: Collection[str]) -> set[str]:
    """The files of an earlier model or adapter in `folder` that the `new` files replace without overwriting them.

    An old `model.safetensors` would be loaded in place of new numbered files.
    """
    replaced = set()
    for path in new:
        home, name = posixpath.split(path)
        if _MODEL.fullmatch(name):
            earlier = [file.name for file in (folder / home).glob("model*") if _MODEL.fullmatch(file.name)]
        elif name in ADAPTER_FILES:
            earlier = [other for other in (*ADAPTER_FILES, NON_ADAPTER_FILE) if (folder / home / other).exists()]
        else:
            continue
        replaced |= {posixpath.join(home, other) for other in earlier}
    return replaced.difference(new)


def hides_adapter(new: Collection[str]) -> bool:
    """Whether the `new` files are a whole model, to which no earlier adapter in their folder must be applied."""
    return ADAPTER_CONFIG not in new and any(name in new for name in _MODEL_FILES)


def separate_model_from_adapter(folder: Path, new: Collection[str]) -> None:
    """`from_pretrained` combines a model and an adapter that share a folder, even if they come from different runs."""
    if hides_adapter(new):
        _set_aside(folder / ADAPTER_CONFIG)
    elif ADAPTER_CONFIG in new and any((folder / name).exists() and name not in new for name in _MODEL_FILES):
        logger.warning(
            "%s also holds a whole model, which from_pretrained will take as the base of the adapter. If that is "
            "another run's model, save the adapter to a folder of its own.",
            folder,
        )


@contextlib.contextmanager
def saving_in_place(folder: Path) -> Iterator[None]:
    """Around other people's code that writes a model to `folder`. Sets aside what would be loaded instead of it.

    Only file times tell old from new here, so no weights of a model or an adapter are deleted.
    """
    before = _stamps(folder)
    yield
    new = {name for name, stamp in _stamps(folder).items() if stamp != before.get(name)}
    for in_order in (_MODEL_FILES, ADAPTER_FILES):
        first_new = next((index for index, name in enumerate(in_order) if name in new), 0)
        for name in in_order[:first_new]:
            _set_aside(folder / name)
    if new.intersection(ADAPTER_FILES) and NON_ADAPTER_FILE not in new:
        (folder / NON_ADAPTER_FILE).unlink(missing_ok=True)
    separate_model_from_adapter(folder, new)


def _stamps(folder: Path) -> dict[str, tuple[int, int, int]]:
    paths = (folder / name for name in (*_MODEL_FILES, *ADAPTER_FILES, ADAPTER_CONFIG, NON_ADAPTER_FILE))
    stats = {path.name: path.stat() for path in paths if path.exists()}
    return {name: (stat.st_ino, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}


def _set_aside(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        kept = path.replace(f"{path}.old")
        logger.warning("from_pretrained would use the earlier %s with the new model, so it is now %s.", path, kept.name)


def belongs_to_earlier_save(path: str, *, was_finished: bool) -> bool:
    """Whether a file under a checkpoint's name must go when that name is saved again.

    In a folder that `was_finished`, configs and tokenizer files describe the earlier model. In any other, a callback
    has put them there for the new one.
    """
    return bool(_STATE.match(path) or (was_finished and _DESCRIPTION.fullmatch(path)))
