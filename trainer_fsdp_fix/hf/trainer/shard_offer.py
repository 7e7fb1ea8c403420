"""Serves a script that ends by taking `state_dict()` on all ranks and passing it to `_save` on one, as Alpaca's does.

Under FSDP2 that state dict holds shards, and the other ranks do not call `_save`. So from `state_dict()` on, a thread
on each of them offers its shards, and its process waits at exit until the rank that saves has ended.
"""

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from trainer_fsdp_fix.backends.base import BackendKind
from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.backends.dtensor import local
from trainer_fsdp_fix.backends.held import hold
from trainer_fsdp_fix.backends.modules import unwrap
from trainer_fsdp_fix.distributed import registry
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.hf.patches.trainer_instance import after_state_dict
from trainer_fsdp_fix.hf.trainer import save_model
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.hf.weights.live_model import LiveModel
from trainer_fsdp_fix.sharding.keeper import Keeper
from trainer_fsdp_fix.sharding.names import plain_name
from trainer_fsdp_fix.sharding.tensors import same_values
from trainer_fsdp_fix.storage import folders

_ACTION = "put together the state dict that _save was given"
_REMEDY = "Nothing was written. Call trainer.save_model(folder) on every rank instead."

_Save = Callable[[dict[str, Any]], None]


class ShardOffer:
    """The shards of one trainer's model, from the end of one `train()` until the start of the next."""

    def __init__(self, context: TrainerContext) -> None:
        """Connect the ranks, and wait for the script's call of `state_dict()`. Every rank must call it."""
        self._context = context
        self._model: LiveModel | None = None
        self._keeper = Keeper()
        self._thread: threading.Thread | None = None
        # The thread needs a connection of its own. When the rank that saves closes it, the offer ends.
        name = context.ranks.broadcast("offer id", folders.new_id())
        store = registry.job_store(f"offer/{name}")
        self._ranks = Ranks(context.ranks.rank, context.ranks.size, store, context.config.timeout)
        self._ranks.barrier("connect")
        self._hook = after_state_dict(unwrap(context.wrapped), self._note_state_dict)

    @classmethod
    def after_training(cls, context: TrainerContext) -> "ShardOffer | None":
        """Return an offer if `state_dict()` would give shards. Every rank must call it."""
        if context.ranks.size > 1 and backend_of(context.wrapped).kind is BackendKind.FSDP2:
            return cls(context)
        return None

    def withdraw(self) -> None:
        """End the offer. Every rank must call it."""
        self._hook.remove()
        if self._thread:
            self._thread.join()
        self._ranks.disconnect()

    def can_complete(self, state_dict: Mapping[str, Any] | None) -> bool:
        """Return whether a state dict holds shards, and the other ranks have been asked to offer theirs."""
        has_shards = any(isinstance(value, DTensor) for value in (state_dict or {}).values())
        return has_shards and self._model is not None and self._context.trainer.args.should_save

    def save_whole(self, folder: Path, state_dict: Mapping[str, Any], save: _Save) -> None:
        """Call `save` with whole tensors in place of the shards in `state_dict`, which may have been cast or moved."""
        assert self._model
        weights = {name: weight for weight in self._model.weights for name in weight.names}
        shards = {name: value for name, value in state_dict.items() if isinstance(value, DTensor)}
        for name, value in shards.items():
            weight, given = weights.get(plain_name(name)), local(value).cpu()
            is_same = weight and weight.data.shape == given.shape and same_values(weight.data.to(given), given)
            if not is_same:
                raise CheckpointError(f"_save was given a shard of {name} that is not the model's own. {_REMEDY}")

        def save_from(path: Path) -> None:
            assert self._model
            values = safetensors.torch.load_file(path)
            with save_model.showing_whole(self._context, self._model, None, values) as tensors:
                wanted = {name: (tensors[plain_name(name)], shard.dtype) for name, shard in shards.items()}
                cast = {pair: pair[0].detach().to(pair[1]) for pair in set(wanted.values())}  # Ties stay ties.
                save({name: cast[wanted[name]] if name in shards else state_dict[name] for name in state_dict})

        self._assemble(folder.absolute(), save_from)

    def _note_state_dict(self, module: nn.Module, state_dict: Mapping[str, Any]) -> None:
        if self._model or not any(isinstance(value, DTensor) for value in state_dict.values()):
            return
        self._model = LiveModel(hold(backend_of(module), self._keeper))
        if not self._context.trainer.args.should_save:
            self._thread = threading.Thread(target=self._serve, name="fsdp_safe offer", daemon=True)
            self._thread.start()
            atexit.register(self._wait_at_exit, os.getpid())

    def _serve(self) -> None:
        device = self._context.trainer.args.device
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            while self._ranks.in_contact:
                with contextlib.suppress(CheckpointError):  # The rank that saves raises it too, or has ended.
                    self._assemble(None, lambda _: None)

    def _assemble(self, folder: Path | None, use: Callable[[Path], None]) -> None:
        assert self._model
        ranks, everywhere = self._ranks, self._context.trainer.args.save_on_each_node
        with ranks.together(_ACTION):
            target = ranks.broadcast("folder", folder)
            assert target
            with save_model.assembled(self._model, target, None, ranks, on_every_disk=everywhere) as path:
                if name := self._keeper.changed():
                    raise CheckpointError(f"{name} has changed since the first state_dict() after training. {_REMEDY}")
                ranks.barrier("shards unchanged")
                use(path)

    def _wait_at_exit(self, pid: int) -> None:
        has_crashed = hasattr(sys, "last_value")
        if self._thread and os.getpid() == pid and not has_crashed:
            self._thread.join()
