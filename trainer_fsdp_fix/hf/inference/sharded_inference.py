"""`sharded_inference`: runs forward passes and generation on a sharded model, with uneven work on each rank.

FSDP and ZeRO gather a layer when a rank reaches it, and hang if another rank never does. Here the calls go to an
unwrapped copy of the model, whose layers ask for their weights. The ranks agree on which layer to gather next, and a
rank with nothing left to do goes on serving its shards until all are done. The live model is only read.
"""

import contextlib
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import send_to_device
from torch import nn

from trainer_fsdp_fix import flags
from trainer_fsdp_fix.backends.base import Weight
from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.backends.mixed_precision import casts_by_module, parameter_dtypes
from trainer_fsdp_fix.backends.modules import named_modules
from trainer_fsdp_fix.backends.unwrapped_copy import calls_redirected
from trainer_fsdp_fix.checkpoint.save.coverage import agree_on_coverage
from trainer_fsdp_fix.distributed import registry
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError, UnsupportedSetupError
from trainer_fsdp_fix.hf.inference.casts import MixedPrecision
from trainer_fsdp_fix.hf.weights.live_model import LiveModel, exported_spec
from trainer_fsdp_fix.sharding.names import MODEL
from trainer_fsdp_fix.sharding.tensors import unflatten

# Any element type can be viewed at a multiple of this.
_ALIGNMENT = 16


@contextlib.contextmanager
def sharded_inference(model: nn.Module, *, timeout: float | None = None) -> Iterator[nn.Module]:
    """Let each rank call `model(...)` and `model.generate(...)` in the block as often as it likes, or never.

    Every rank must enter the block, and all leave it together. Do not call collectives of your own inside it.

    Args:
        model: The model in all its wrappers. If it is not sharded, the block has no effect.
        timeout: The seconds to wait for another rank. By default, `--fsdp_safe_timeout` or `FSDP_SAFE_TIMEOUT`.

    Yields:
        A model whose submodules may be called too.

    Raises:
        CheckpointError: If the block raises on another rank. That rank gets its own exception.
        UnsupportedSetupError: Under tensor or expert parallelism.
    """
    backend = backend_of(model).for_export()
    if not backend.sharded:
        yield model
        return
    if backend.splits_layers:
        raise UnsupportedSetupError(
            f"sharded_inference cannot run a model under {backend.label()}, whose ranks compute each layer together. "
            "Call the model itself on every rank, with the same inputs on the ranks that share a batch."
        )
    ranks, own_error = registry.job_ranks(flags.configured().timeout if timeout is None else timeout), None
    try:
        with ranks.together("run sharded_inference"):
            server = _Server(LiveModel(backend), ranks)
            with calls_redirected(
                model, forward=server.call("__call__"), generate=server.call("generate", synced_gpus=False)
            ):
                try:
                    yield server.unwrapped
                except Exception as error:
                    own_error = error
                    raise
            server.serve_until_all_are_done()
    except CheckpointError:
        if own_error is None:
            raise
        raise own_error from own_error.__cause__


class _Server:
    """Gathers the units of a model for whichever rank needs one.

    A unit is a block, such as a decoder layer, and goes by its prefix. The unit with the empty name has all that lies
    outside the blocks, and stays gathered.
    """

    def __init__(self, model: LiveModel, ranks: Ranks) -> None:
        self._model, self._ranks = model, ranks
        self._device = model.backend.compute_device()
        params = [weight for weight in model.weights if not weight.is_buffer]
        dtypes = parameter_dtypes(model.backend.model)
        self._specs = {
            weight.name: exported_spec(weight, next((dtypes[name] for name in weight.names if name in dtypes), None))
            for weight in params
        }
        values = {weight.name: weight.data if weight.is_buffer else self._absent(weight) for weight in model.weights}
        self.unwrapped: Any
        self.unwrapped, self._tensors = model.unwrapped(values=values)
        self.unwrapped.requires_grad_(False)
        self._precision = MixedPrecision(self.unwrapped, casts_by_module(model.backend.model), self._device)
        self._precision.apply()
        if hasattr(self.unwrapped, "generate"):
            self.unwrapped.generate = functools.partial(self._generate, self.unwrapped.generate, synced_gpus=False)
        suppliers = agree_on_coverage([weight.shard(MODEL) for weight in params], ranks).suppliers
        self._supplied = {key.name for key, found in suppliers.items() if any(ranks.rank in one.ranks for one in found)}
        blocks = _blocks(self.unwrapped)
        self._units: dict[str, list[Weight]] = defaultdict(list)
        for weight in params:
            homes = {_block_of(name, blocks) for name in weight.names}
            self._units[homes.pop() if len(homes) == 1 else ""].append(weight)
        self._order, self._users = list(self._units), Counter[str]()
        for prefix, module in named_modules(self.unwrapped):
            if (unit := _block_of(prefix, blocks)) and unit in self._units:
                module.register_forward_pre_hook(lambda *_, unit=unit: self._acquire(unit), prepend=True)  # type: ignore[misc]
                module.register_forward_hook(lambda *_, unit=unit: self._release(unit), always_call=True)  # type: ignore[misc]
        if "" in self._units:
            self._acquire("")

    def call(self, method: str, **fixed: Any) -> Callable[..., Any]:
        """Return a function that calls a method of the unwrapped copy, with the keyword arguments in `fixed`."""

        def call(*args: Any, **kwargs: Any) -> Any:
            if self.unwrapped.training != self._model.module.training:
                self.unwrapped.train(self._model.module.training)
            args, kwargs = send_to_device((args, kwargs), self._device)  # FSDP does this in the hooks that we bypass.
            return getattr(self.unwrapped, method)(*args, **kwargs | fixed)

        return call

    def serve_until_all_are_done(self) -> None:
        """Go on giving this rank's shards to the ranks that are still working."""
        while self._serve(None) is not None:
            pass

    def _generate(self, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._precision.model_inputs((args, kwargs))
        return generate(*args, **kwargs)

    def _acquire(self, unit: str) -> None:
        while not self._users[unit] and self._serve(unit) != unit:
            pass
        self._users[unit] += 1

    def _release(self, unit: str) -> None:
        self._users[unit] = max(0, self._users[unit] - 1)
        if not self._users[unit]:
            for weight in self._units[unit]:
                self._tensors[weight.name].data = self._absent(weight)

    def _serve(self, wanted: str | None) -> str | None:
        """Gather the earliest unit that any rank waits for, so that slower ranks catch up. Every rank must call it.

        `wanted` is the unit that this rank waits for, if any. Returns the gathered unit, or `None` once all are done.
        """
        done = len(self._order)
        earliest = min(self._ranks.gather_counts("wanted unit", done if wanted is None else self._order.index(wanted)))
        if earliest == done:
            return None
        unit = self._order[earliest]
        gathered = self._gather(self._units[unit])
        if unit == wanted:
            for name, tensor in gathered.items():
                self._tensors[name].data = tensor
        return unit

    def _gather(self, weights: list[Weight]) -> dict[str, torch.Tensor]:
        """Return the whole of each weight. Every rank must call it.

        Each byte is filled in by one rank and is zero on the others, so an all-reduce of integers gathers it exactly.
        """
        sizes = [math.ceil(self._specs[weight.name].nbytes / _ALIGNMENT) * _ALIGNMENT for weight in weights]
        with torch.inference_mode(False), torch.no_grad():
            buffer, tensors = torch.zeros(sum(sizes), dtype=torch.uint8, device=self._device), {}
            for weight, part in zip(weights, buffer.split(sizes), strict=True):
                spec = self._specs[weight.name]
                flat = part[: spec.nbytes].view(spec.dtype)
                if weight.name in self._supplied:
                    band = weight.tile.band_of(weight.region)
                    weight.tile.scatter(band, band.read(flat), weight.data.reshape(-1))
                tensors[weight.name] = unflatten(flat, spec.shape, weight.dim_order)
            if self._ranks.size > 1:
                dist.all_reduce(buffer.view(torch.int32))
        return tensors

    def _absent(self, weight: Weight) -> torch.Tensor:
        """Return a stand-in that takes no memory. It is NaN, to expose code that reads it outside its block."""
        dtype, shape = self._specs[weight.name]
        with torch.inference_mode(False):
            value = torch.nan if dtype.is_floating_point else 0
            return torch.full((), value, dtype=dtype, device=self._device).expand(shape)


def _blocks(model: nn.Module) -> set[str]:
    """Return the prefixes of the members of module lists, or in a model without any, of its leaf modules."""
    modules = dict(named_modules(model))
    lists = {prefix for prefix, module in modules.items() if isinstance(module, nn.ModuleList | nn.Sequential)}
    members = {f"{prefix}{name}." for prefix in lists for name, _ in modules[prefix].named_children()}
    members -= {prefix for prefix in lists if isinstance(modules[prefix], nn.ModuleList)}  # A list has no forward.
    return members or {prefix for prefix, module in modules.items() if prefix and not any(module.children())}


def _block_of(name: str, blocks: set[str]) -> str:
    prefixes = (name[: index + 1] for index, letter in enumerate(name) if letter == ".")
    return next((prefix for prefix in prefixes if prefix in blocks), "")
