"""Lets a script's own `_save` write a checkpoint's small files, while the weights are written from the shards.

That is right only if it hands the weights on unchanged. So it gets a model without data, and is aborted as soon as
it uses a tensor. The caller then runs it with the real weights instead.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import Trainer
from typing_extensions import override

from trainer_fsdp_fix.backends.held import tensors_in
from trainer_fsdp_fix.backends.modules import unwrap
from trainer_fsdp_fix.checkpoint.save.pending import PendingSave
from trainer_fsdp_fix.checkpoint.save.writes import BytesWrite
from trainer_fsdp_fix.formats.filenames import ADAPTER_FILES, MODEL_ENTRY_FILES
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.patches.scoped import replaced
from trainer_fsdp_fix.hf.patches.trainer_instance import showing_model
from trainer_fsdp_fix.hf.trainer import override_source
from trainer_fsdp_fix.hf.weights.hub_files import ModelFiles
from trainer_fsdp_fix.hf.weights.live_model import LiveModel
from trainer_fsdp_fix.storage import folders

# The options of `save_pretrained` that change nothing about the files while they are true.
_PLAIN_OPTIONS = ("is_main_process", "safe_serialization")

_Write = Callable[[Any, Path, dict[str, Any]], None]
"""Saves a model to a folder, given the state dict to write."""


class _NeedsWeights(BaseException):
    """Aborts the script's `_save`. It is a `BaseException`, so that `except Exception` does not catch it."""


class _Handover(TorchFunctionMode):
    """Runs around the script's `_save` on meta tensors, and raises `_NeedsWeights` if that computes with one."""

    def __init__(self, model: LiveModel, model_files: ModelFiles, pending: PendingSave) -> None:
        super().__init__()
        self.module, self.tensors = model.unwrapped()
        self.is_received = False
        self._model, self._pending = model, pending
        self._model_files = dataclasses.replace(model_files, indexes={})
        self._is_writing = False

    def receive(self, write: _Write, folder: Any, state_dict: Mapping[str, Any] | None) -> None:
        """Write all files but the weights with `write`.

        Raises `_NeedsWeights` unless `state_dict` is the model's own, unchanged, and `folder` is the checkpoint's.
        """
        given = self.module.state_dict() if state_dict is None else state_dict
        is_same = given.keys() == self.tensors.keys() and all(given[name] is self.tensors[name] for name in given)
        if not is_same or folder is None or Path(folder) != self._pending.folder:
            raise _NeedsWeights
        with replaced(self, "_is_writing", True):
            self._model_files.write_metadata(
                self._pending, self._model, None, lambda _, scratch, empty: write(self.module, scratch, empty)
            )
        self.is_received = True

    def save_pretrained(self, save_directory: Any, *args: Any, state_dict: Any = None, **kwargs: Any) -> None:
        """Replace the model's `save_pretrained` while the script's `_save` runs."""
        if self._is_writing:
            kind: Any = type(self.module)
            kind.save_pretrained(self.module, save_directory, *args, state_dict=state_dict, **kwargs)
        elif args or not all(name in _PLAIN_OPTIONS and value is True for name, value in kwargs.items()):
            raise _NeedsWeights
        else:
            self.receive(_save_pretrained, save_directory, state_dict)

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_writing or not any(tensor.is_meta for tensor in tensors_in((args, kwargs))):
            return func(*args, **(kwargs or {}))
        if func is torch.Tensor.detach:  # As `state_dict` calls it.
            return args[0]
        raise _NeedsWeights


def _save_pretrained(module: Any, folder: Path, state_dict: dict[str, Any]) -> None:
    module.save_pretrained(str(folder), state_dict=state_dict)


class OwnSave:
    """What is known about the script's own version of `_save`.

    Attributes:
        handover: Set while it runs on meta tensors. Our `_save` then passes its arguments to `handover.receive`.
    """

    def __init__(self, trainer: Trainer, user_class: type) -> None:
        self.handover: _Handover | None = None
        self._trainer, self._user_class = trainer, user_class

    @functools.cached_property
    def passes_weights_on(self) -> bool:
        """Whether the script's `_save` only passes the weights on and writes other files.

        This is a guess from its source, which `write_metadata` overwrites once it has run the method.
        """
        assert self._trainer.model is not None
        model = unwrap(self._trainer.model)
        has_own_format = hasattr(model, "save_pretrained") and not compat.is_pretrained(model)
        if has_own_format or "_save" in vars(self._trainer):
            return False
        return override_source.only_writes(self._user_class, "_save")

    def write_metadata(
        self, model: LiveModel, model_files: ModelFiles, pending: PendingSave, *, is_given: bool
    ) -> ModelFiles:
        """Run the script's `_save` without weights, and return the weight files to stream. Every rank must call it.

        `is_given` says whether `_save` gets a state dict, which stock passes only for a sharded model.
        """
        is_done = pending.ranks.is_main and self._run(model, model_files, pending, is_given=is_given)
        self.passes_weights_on = pending.ranks.broadcast("passes the weights on", is_done)
        if not self.passes_weights_on:
            return model_files.by_other_means()
        if pending.ranks.is_main:
            for name, text in model_files.indexes.items():
                pending.add_write(BytesWrite(name, text))
        return model_files

    def _run(self, model: LiveModel, model_files: ModelFiles, pending: PendingSave, *, is_given: bool) -> bool:
        handover, before = _Handover(model, model_files, pending), set(pending.folder.iterdir())
        reserved = (*MODEL_ENTRY_FILES, *ADAPTER_FILES, *(file.path for file in model_files.files))
        # Any real error is raised again when the caller runs `_save` with the weights.
        with contextlib.suppress(_NeedsWeights, Exception), self._watching(handover):
            given = {"state_dict": dict(handover.tensors)} if is_given else {}
            self._trainer._save(str(pending.folder), **given)
            if handover.is_received and not any((pending.folder / name).exists() for name in reserved):
                return True
        for path in set(pending.folder.iterdir()) - before:
            folders.remove(path)
        return False

    @contextlib.contextmanager
    def _watching(self, handover: _Handover) -> Iterator[None]:
        if compat.is_pretrained(handover.module):
            vars(handover.module)["save_pretrained"] = handover.save_pretrained
        with replaced(self, "handover", handover), showing_model(self._trainer, handover.module), handover:
            yield
