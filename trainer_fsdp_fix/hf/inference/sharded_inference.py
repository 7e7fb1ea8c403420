"""`sharded_inference`: forward passes and generation with uneven work on each rank.

FSDP and ZeRO gather a layer when a rank reaches it, and hang if another rank never does. Here the calls go to an
unwrapped twin of the model, whose layers ask for their weights. The ranks agree on which layer to gather next, and a
rank with nothing left to do goes on serving its shards until all are done. The live model is only read.
"""

import contextlib
import functools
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
from trainer_fsdp_fix.checkpoint.save.coverage import agree
from trainer_fsdp_fix.distributed import registry
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.hf.inference.casts import MixedPrecision
from trainer_fsdp_fix.hf.weights.live_model import LiveModel, exported_spec
from trainer_fsdp_fix.sharding.tensors import unflatten

# Any element type can be viewed at a multiple of this.
_ALIGNMENT = 16


@contextlib.contextmanager
def sharded_inference(model: nn.Module, *, timeout: float | None = None) -> Iterator[nn.Module]:
    """Inside the block, each rank may call `model(...)` and `model.generate(...)` as often as it likes, or never.

    Every rank must enter it, and all leave it together. An exception on one rank ends the block on all. Do not call
    collectives of your own inside it. It yields a model whose submodules may be called too.

    `timeout` is the seconds to wait for another rank; by default, `--fsdp_safe_timeout` or `FSDP_SAFE_TIMEOUT`.
    """
    backend = backend_of(model).for_export()
    if not backend.sharded:
        yield model
        return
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
    """A unit is a block of the model, or the empty name for all that lies outside the blocks and stays gathered."""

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
        runs = agree([weight.shard("model") for weight in params], ranks).runs
        self._supplied = {
            key.name for key, found in runs.items() if any(ranks.rank in series.ranks for series in found)
        }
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
        def call(*args: Any, **kwargs: Any) -> Any:
            if self.unwrapped.training != self._model.module.training:
                self.unwrapped.train(self._model.module.training)
            args, kwargs = send_to_device((args, kwargs), self._device)  # FSDP does this in the hooks that we bypass.
            return getattr(self.unwrapped, method)(*args, **kwargs | fixed)

        return call

    def serve_until_all_are_done(self) -> None:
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
        for weight in () if self._users[unit] else self._units[unit]:
            self._tensors[weight.name].data = self._absent(weight)

    def _serve(self, wanted: str | None) -> str | None:
        """Gather the earliest unit that any rank waits for, so that ranks which are out of step fall into it."""
        wishes = self._ranks.gather_counts(
            "wanted unit", len(self._order) if wanted is None else self._order.index(wanted)
        )
        if min(wishes) == len(self._order):
            return None
        unit = self._order[min(wishes)]
        gathered = self._gather(self._units[unit])
        for name, tensor in gathered.items() if unit == wanted else ():
            self._tensors[name].data = tensor
        return unit

    def _gather(self, weights: list[Weight]) -> dict[str, torch.Tensor]:
        """Each byte comes from one rank and is zero on the others, so a sum of integers moves it exactly."""
        sizes = [-(-self._specs[weight.name].nbytes // _ALIGNMENT) * _ALIGNMENT for weight in weights]
        with torch.inference_mode(False), torch.no_grad():
            buffer, tensors = torch.zeros(sum(sizes), dtype=torch.uint8, device=self._device), {}
            for weight, part in zip(weights, buffer.split(sizes), strict=True):
                spec = self._specs[weight.name]
                flat = part[: spec.nbytes].view(spec.dtype)
                if weight.name in self._supplied:
                    weight.region.write(flat, weight.data.reshape(-1))
                tensors[weight.name] = unflatten(flat, spec.shape, weight.dim_order)
            if self._ranks.size > 1:
                dist.all_reduce(buffer.view(torch.int32))
        return tensors

    def _absent(self, weight: Weight) -> torch.Tensor:
        """The right shape, type and device in no memory. NaN gives away code that reads it from outside its block."""
        dtype, shape = self._specs[weight.name]
        with torch.inference_mode(False):
            return torch.full((), torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=self._device).expand(
                shape
            )


def _blocks(model: nn.Module) -> set[str]:
    """The prefixes of the members of module lists; in a model without any, of the modules that have parameters."""
    modules = dict(named_modules(model))
    lists = {prefix for prefix, module in modules.items() if isinstance(module, nn.ModuleList | nn.Sequential)}
    members = {f"{prefix}{name}." for prefix in lists for name, _ in modules[prefix].named_children()}
    members -= {prefix for prefix in lists if isinstance(modules[prefix], nn.ModuleList)}  # Nobody calls a list.
    return members or {prefix for prefix, module in modules.items() if prefix and not any(module.children())}


def _block_of(name: str, blocks: set[str]) -> str:
    prefixes = (name[: index + 1] for index, letter in enumerate(name) if letter == ".")
    return next((prefix for prefix in prefixes if prefix in blocks), "")
