"""Serves a script that ends by taking `state_dict()` on all ranks and passing it to `_save` on one, as Alpaca's does.

Under FSDP2 or tensor parallelism that state dict holds DTensors, and the other ranks do not call `_save`. So from
`state_dict()` on, a thread on each of them serves its shards, and its process waits at exit for the rank that saves.
"""

import atexit
import contextlib
import sys
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import TrainingArguments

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

_REMEDY = "Nothing was written. Call trainer.save_model(folder) on every rank instead."


@dataclass(frozen=True)
class _Shards:
    """A rank's shards as they were at `state_dict()`. It does not keep the trainer, and so the optimizer, alive."""

    model: LiveModel
    keeper: Keeper
    ranks: Ranks
    args: TrainingArguments

    @contextlib.contextmanager
    def assembled(self, folder: Path) -> Iterator[Path]:
        """Yield a file in rank 0's `folder` that holds the whole model. Every rank must call it."""
        ranks, everywhere = self.ranks, self.args.save_on_each_node
        with ranks.together("put together the state dict that _save was given"):
            folder = ranks.broadcast("folder", folder)
            with save_model.assembled(self.model, folder, None, ranks, on_every_disk=everywhere) as path:
                if name := self.keeper.changed():
                    raise CheckpointError(f"{name} has changed since the first state_dict() after training. {_REMEDY}")
                ranks.barrier("shards unchanged")
                yield path

    def serve(self) -> None:
        """Take part in each call of `assembled` by the ranks that save, until they close the connection."""
        device = self.args.device
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            while self.ranks.in_contact:
                with contextlib.suppress(CheckpointError), self.assembled(Path()):  # Those ranks raise it too.
                    pass


class ShardOffer:
    """The shards of one trainer's model, from the end of one `train()` until the start of the next."""

    def __init__(self, context: TrainerContext) -> None:
        """Connect the ranks, and wait for the script's call of `state_dict()`. Every rank must call it."""
        self._context = context
        self._shards: _Shards | None = None
        self._thread: threading.Thread | None = None
        # The thread needs a connection of its own. When the rank that saves closes it, the offer ends.
        store = registry.job_store(f"offer/{context.ranks.broadcast('offer id', folders.new_id())}")
        self._ranks = Ranks(context.ranks.rank, context.ranks.size, store, context.config.timeout)
        self._ranks.barrier("connect")
        self._hook = after_state_dict(unwrap(context.wrapped), self._note_state_dict)

    @classmethod
    def after_training(cls, context: TrainerContext) -> "ShardOffer | None":
        """Return an offer if `state_dict()` would give DTensors. Every rank must call it."""
        if context.ranks.size > 1 and backend_of(context.wrapped).kind is BackendKind.FSDP2:
            return cls(context)
        return None

    def withdraw(self) -> None:
        """End the offer. Every rank must call it."""
        self._hook.remove()
        if self._thread:
            self._thread.join()
        self._ranks.disconnect()

    @contextlib.contextmanager
    def completed(self, folder: Path, state_dict: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Yield `state_dict` with whole tensors in place of any of the offered shards. They may have been cast."""
        given = _dtensors_in(state_dict)
        if not (given and self._shards and self._context.trainer.args.should_save):
            yield state_dict
            return
        model = self._shards.model
        _require_own(given, model)
        with (
            self._shards.assembled(folder.absolute()) as path,
            save_model.showing_whole(self._context, model, None, safetensors.torch.load_file(path)) as tensors,
        ):
            wanted = {name: (tensors[plain_name(name)], shard.dtype) for name, shard in given.items()}
            cast = {(tensor, dtype): tensor.detach().to(dtype) for tensor, dtype in wanted.values()}  # Keeps the ties.
            yield {**state_dict, **{name: cast[key] for name, key in wanted.items()}}

    def _note_state_dict(self, module: nn.Module, state_dict: Mapping[str, Any]) -> None:
        if self._shards or not _dtensors_in(state_dict):
            return
        keeper, args = Keeper(), self._context.trainer.args
        self._shards = _Shards(LiveModel(hold(backend_of(module), keeper)), keeper, self._ranks, args)
        if not args.should_save:
            self._thread = threading.Thread(target=self._shards.serve, name="fsdp_safe offer", daemon=True)
            self._thread.start()
            atexit.register(_wait_unless_crashed, self._thread)


def _dtensors_in(state_dict: Mapping[str, Any]) -> dict[str, DTensor]:
    return {name: value for name, value in state_dict.items() if isinstance(value, DTensor)}


def _require_own(given: Mapping[str, DTensor], model: LiveModel) -> None:
    """Raise if the script has computed other values from a shard. The other ranks' shards would not go with those."""
    weights = {name: weight for weight in model.weights for name in weight.names}
    for name, value in given.items():
        weight, shard = weights.get(plain_name(name)), local(value).cpu()
        if not (weight and weight.data.shape == shard.shape and same_values(weight.data.to(shard), shard)):
            raise CheckpointError(f"_save was given a shard of {name} that is not the model's own. {_REMEDY}")


def _wait_unless_crashed(thread: threading.Thread) -> None:
    if not hasattr(sys, "last_value"):  # Python sets it for an uncaught exception.
        thread.join()
