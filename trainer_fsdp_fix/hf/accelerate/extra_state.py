"""A custom loop's small state: schedulers, scaler, samplers, registered objects and random generators."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import xxhash
from accelerate import Accelerator
from accelerate.data_loader import SeedableRandomSampler
from torch import nn

from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.checkpoint.load.opening import Checkpoint
from trainer_fsdp_fix.checkpoint.save.pending import Draft
from trainer_fsdp_fix.checkpoint.state import rng
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.formats import safe_pickle
from trainer_fsdp_fix.formats.filenames import for_rank
from trainer_fsdp_fix.hf.compat import Prepared
from trainer_fsdp_fix.messages import logger
from trainer_fsdp_fix.sharding.names import numbered

_FILE = "loop/rank-*.pt"


def is_sharded_model(item: object) -> bool:
    return isinstance(item, nn.Module) and backend_of(item).sharded


def save(draft: Draft, accelerator: Accelerator, prepared: Prepared) -> None:
    """A collective. A rank writes this state only if its own differs from rank 0's."""
    rank = draft.ranks.rank
    state = {
        "step": accelerator.step,
        "scaler": accelerator.scaler and accelerator.scaler.state_dict(),
        "schedulers": [scheduler.state_dict() for scheduler in prepared.schedulers],
        "registered objects": [item.state_dict() for item in _objects(prepared)],
        "stateful loaders": [loader.state_dict() for loader in _stateful(prepared)],
    }
    data = safe_pickle.encode(state, "the state of a scheduler, data loader or registered object")
    digest = xxhash.xxh3_64_intdigest(data)
    if draft.ranks.broadcast("loop digest", digest) != digest or rank == 0:
        draft.write_bytes(for_rank(_FILE, rank), data)
    own = {"now": rng.capture([accelerator.device]), "samplers": [_order_of(one) for one in prepared.loaders]}
    draft.write_object(rng.file_of(rank), own, "the random state")


class SavedCheckpoint:
    """The small state in a checkpoint, checked against the live objects. Making one changes nothing."""

    def __init__(self, checkpoint: Checkpoint, accelerator: Accelerator, prepared: Prepared, *, may_lack: bool) -> None:
        """With `may_lack`, what the checkpoint has none of is listed in `absent` instead of being refused."""
        self._accelerator, self._prepared = accelerator, prepared
        self._random = rng.read_own(checkpoint)
        self.absent = [] if self._random else ["random generators"]
        paths = [path for path in checkpoint.locations if path.startswith("loop/")]
        same_ranks = checkpoint.manifest.info.get("ranks") == checkpoint.ranks.size
        own = for_rank(_FILE, checkpoint.ranks.rank)
        self._state = checkpoint.read(own if same_ranks and own in paths else for_rank(_FILE, 0)) or {
            "step": (self._random or {}).get("step", 0),
            "scaler": checkpoint.read("scaler.pt"),
            "schedulers": _series(checkpoint, lambda n: f"{numbered('scheduler', n)}.bin")
            or _series(checkpoint, lambda n: f"{numbered('scheduler', n)}.pt"),
            "registered objects": _series(checkpoint, "custom_checkpoint_{}.pkl".format),
            "stateful loaders": _series(checkpoint, lambda n: f"{numbered('dl_state_dict', n)}.bin"),
        }
        if len(paths) > 1 and not same_ranks and checkpoint.ranks.is_main:
            logger.warning(
                "The ranks' registered objects or loaders differed. On this number of ranks, all get rank 0's."
            )
        live = {
            "schedulers": prepared.schedulers,
            "registered objects": _objects(prepared),
            "stateful loaders": _stateful(prepared),
        }
        for kind, items in live.items():
            if may_lack and items and not self._state[kind]:
                self.absent.append(kind)
            elif len(items) != len(self._state[kind]) and (items or prepared.optimizers):
                raise CheckpointError(
                    f"it holds {len(self._state[kind])} {kind}, and this accelerator has {len(items)}. Nothing was "
                    "changed. Prepare and register the same ones, in the same order, before load_state."
                )

    def schedulers(self) -> Iterator[tuple[Any, dict[str, Any]]]:
        return zip(self._prepared.schedulers, self._state["schedulers"], strict=False)

    def restore(self) -> None:
        """All but the schedulers. The random state comes last, in case anything else draws from it."""
        accelerator, prepared, state = self._accelerator, self._prepared, self._state
        accelerator.step = state.get("step", 0)
        if accelerator.scaler and state.get("scaler"):
            accelerator.scaler.load_state_dict(state["scaler"])
        for items, kind in ((_objects(prepared), "registered objects"), (_stateful(prepared), "stateful loaders")):
            for item, saved in zip(items, state[kind], strict=False):
                item.load_state_dict(saved)
        if self._random:
            for loader, order in zip(prepared.loaders, self._random.get("samplers", ()), strict=False):
                _restore_order(loader, order)
            rng.restore(self._random["now"], [accelerator.device])


def _series(checkpoint: Checkpoint, name: Callable[[int], str]) -> list[Any]:
    """accelerate and Trainer give each object a numbered file."""
    states = (checkpoint.read(name(index)) for index in itertools.count())
    return list(itertools.takewhile(lambda state: state is not None, states))


def _objects(prepared: Prepared) -> list[Any]:
    return [item for item in prepared.objects if not is_sharded_model(item)]


def _stateful(prepared: Prepared) -> list[Any]:
    return [loader for loader in prepared.loaders if getattr(loader, "use_stateful_dataloader", False)]


def _sampler_of(loader: Any) -> Any:
    for name in ("batch_sampler", "sampler"):
        if (inner := getattr(loader, name, None)) is not None:
            return _sampler_of(inner)
    return loader


def _order_of(loader: Any) -> dict[str, Any]:
    """What decides the order of a loader's next epoch."""
    sampler = _sampler_of(loader)
    if isinstance(sampler, SeedableRandomSampler):
        return {"epoch": loader.iteration, "seed": sampler.initial_seed}
    generator = getattr(sampler, "generator", None)
    return {"epoch": loader.iteration, "generator": generator and generator.get_state()}


def _restore_order(loader: Any, order: dict[str, Any]) -> None:
    sampler = _sampler_of(loader)
    loader.set_epoch(order["epoch"])
    if "seed" in order:
        sampler.initial_seed = order["seed"]
    elif order["generator"] is not None and getattr(sampler, "generator", None) is not None:
        sampler.generator.set_state(order["generator"])
