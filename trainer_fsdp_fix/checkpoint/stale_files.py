"""The files that must not stay beside a newly saved model, because they would change what `from_pretrained` loads."""

import posixpath
import re
from collections.abc import Collection
from pathlib import Path

from trainer_fsdp_fix.report import logger
from trainer_fsdp_fix.storage.foreign.whole import ADAPTER_FILES, NON_ADAPTER_FILE

_MODEL = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_ADAPTER_CONFIG = "adapter_config.json"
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


def separate_model_from_adapter(folder: Path, new: Collection[str]) -> None:
    """`from_pretrained` combines a model and an adapter that share a folder, even if they come from different runs."""
    has_new_model = any(map(_MODEL.fullmatch, new))
    if has_new_model and _ADAPTER_CONFIG not in new and (folder / _ADAPTER_CONFIG).exists():
        kept = (folder / _ADAPTER_CONFIG).replace(folder / f"{_ADAPTER_CONFIG}.old")
        logger.warning("An earlier adapter would be applied to the model in %s, so its config is now %s.", folder, kept)
    elif _ADAPTER_CONFIG in new and not has_new_model and any(_MODEL.fullmatch(p.name) for p in folder.iterdir()):
        logger.warning(
            "%s also holds a whole model, which from_pretrained will take as the base of the adapter. If that is "
            "another run's model, save the adapter to a folder of its own.",
            folder,
        )


def belongs_to_earlier_save(path: str, *, was_finished: bool) -> bool:
    """Whether a file under a checkpoint's name must go when that name is saved again.

    In a folder that `was_finished`, configs and tokenizer files describe the earlier model. In any other, a callback
    has put them there for the new one.
    """
    return bool(_STATE.match(path) or (was_finished and _DESCRIPTION.fullmatch(path)))
