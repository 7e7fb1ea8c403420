"""`RenderedFiles`: the config, tokenizer and arguments of a checkpoint, rendered anew only when they change."""

import enum
import inspect
import logging
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from torch import nn
from transformers import Trainer

from trainer_fsdp_fix.hf.trainer.code_origin import is_library_code
from trainer_fsdp_fix.hf.weights.live_model import LiveModel
from trainer_fsdp_fix.storage import files

_PLAIN = (type(None), bool, int, float, str, bytes)
# A larger collection, such as a vocabulary, counts as unchanged while it is the same object and has the same length.
_LARGEST_COLLECTION = 1024
_DEEPEST, _MOST_OBJECTS = 8, 20_000
_OPAQUE = (nn.Module, type, types.ModuleType, logging.Logger, enum.Enum)
_MODEL_ATTRIBUTES = ("config", "generation_config", "peft_config", "model_tags")


class _Rendered(NamedTuple):
    """Cached files, which are valid for as long as `outline` stays the same."""

    outline: object
    objects: object
    """The objects whose ids are in `outline`, kept alive so that Python cannot reuse those ids."""
    contents: Mapping[str, bytes]


class RenderedFiles:
    """Keeps what stock's `_save` has written beside the weights. Only rank 0 uses it."""

    def __init__(self) -> None:
        self._last: _Rendered | None = None

    def if_current(self, trainer: Trainer, model: LiveModel) -> Mapping[str, bytes] | None:
        """Return the files by their paths, unless anything that goes into them has changed since `keep`."""
        if self._last is None or not _is_rendered_by_libraries(trainer, model):
            return None
        return self._last.contents if _outline_of(trainer, model)[0] == self._last.outline else None

    def keep(self, trainer: Trainer, model: LiveModel, folder: Path) -> Mapping[str, bytes]:
        """Read the files that have just been rendered into `folder`, and return them."""
        contents = {path: (folder / path).read_bytes() for path in files.walk(folder)}
        self._last = _Rendered(*_outline_of(trainer, model), contents)
        return contents


def _processor_of(trainer: Trainer) -> Any:
    if trainer.processing_class is not None:
        return trainer.processing_class
    return getattr(trainer.data_collator, "tokenizer", None)


def _is_rendered_by_libraries(trainer: Trainer, model: LiveModel) -> bool:
    """Return false if the script's code takes part, which might write something else each time."""
    processor = _processor_of(trainer)
    parts = [processor, model.module, *_configs_of(model), *getattr(model.module, "peft_config", {}).values()]
    return is_library_code([Trainer._save, type(processor), *(getattr(one, "save_pretrained", None) for one in parts)])


def _configs_of(model: LiveModel) -> list[object]:
    return [getattr(model.module, name, None) for name in _MODEL_ATTRIBUTES]


def _outline_of(trainer: Trainer, model: LiveModel) -> tuple[object, object]:
    """Return a value that differs after a change to anything that `_save` writes, and the objects that it refers to."""
    seen: dict[int, object] = {}
    parts = [trainer.args, _processor_of(trainer), *_configs_of(model)]
    return (model.outline, [_outline(part, seen, _DEEPEST) for part in parts]), seen


def _outline(value: Any, seen: dict[int, object], depth: int) -> object:
    """Return plain data as it is, the attributes of other objects, and only the identity of what has none."""
    if type(value) in _PLAIN:
        return type(value), value
    is_known, seen[id(value)] = id(value) in seen, value
    if is_known or isinstance(value, _OPAQUE):
        return id(value)
    if not depth or len(seen) > _MOST_OBJECTS:
        return object()  # It equals nothing, so what cannot be looked at counts as changed.
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, tokenizers.Tokenizer):  # Its state is in Rust.
        steps = (value.normalizer, value.pre_tokenizer, value.post_processor, value.decoder)
        names = [name for name, member in vars(type(value.model)).items() if inspect.isgetsetdescriptor(member)]
        options = [getattr(value.model, name) for name in names]
        sizes = value.get_vocab_size(with_added_tokens=False), len(value.get_added_tokens_decoder())
        return id(value), value.truncation, value.padding, type(value.model), options, sizes, *map(str, steps)
    if isinstance(value, dict | list | tuple | set | frozenset):
        if len(value) > _LARGEST_COLLECTION:
            return id(value), len(value)
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        return [_outline(part, seen, depth - 1) for part in parts]
    return id(value), _outline(getattr(value, "__dict__", None), seen, depth)
