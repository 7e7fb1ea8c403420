"""Captures and restores a rank's random generators: Python's, NumPy's, torch's and its accelerator's."""

import contextlib
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from trainer_fsdp_fix.checkpoint.load.source import CheckpointSource
from trainer_fsdp_fix.checkpoint.save.writes import BytesWrite
from trainer_fsdp_fix.formats.filenames import RNG_STATE, for_rank

RandomState = dict[str, Any]
Generator = random.Random | np.random.Generator | np.random.RandomState | torch.Generator


def capture(devices: Sequence[torch.device] = ()) -> RandomState:
    """Return the state of the generators, in types that `weights_only` loading accepts."""
    kind, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
        "cpu": torch.get_rng_state(),
        "devices": [(d.type, torch.get_device_module(d).get_rng_state(d)) for d in _in_use(devices)],
    }


def restore(state: RandomState, devices: Sequence[torch.device] = ()) -> None:
    """Set the generators to a captured state. It goes to this rank's device, even if that has another index now."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    for device, (kind, saved) in zip(_in_use(devices), state["devices"], strict=False):
        if device.type == kind:
            torch.get_device_module(device).set_rng_state(saved, device)


@contextlib.contextmanager
def preserved(devices: Sequence[torch.device]) -> Iterator[RandomState]:
    """Undo a block's random draws. Yields the state from before it."""
    before = capture(devices)
    try:
        yield before
    finally:
        restore(before, devices)


def is_generator(thing: object) -> bool:
    """Return whether something is a generator of Python, NumPy or torch that has a state."""
    kind = type(thing)  # `isinstance` would run the code of a proxy object.
    if issubclass(kind, random.Random):
        return kind.getstate is random.Random.getstate  # `SystemRandom` has no state.
    return issubclass(kind, np.random.RandomState | np.random.Generator) or torch.Generator in kind.__mro__


def get_state(generator: Generator) -> Any:
    """Return a copy of one generator's state, in types that `safe_pickle` accepts."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.get_state()


def set_state(generator: Generator, state: Any) -> None:
    """Set a generator to what `get_state` returned for one of its kind."""
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def comparable(state: RandomState) -> tuple[Any, ...]:
    """Return a captured state in a form that `==` can compare."""
    return state["python"], state["numpy"], state["cpu"].tolist(), [one.tolist() for _, one in state["devices"]]


def write_for(rank: int, state: Mapping[str, Any]) -> BytesWrite:
    """Return the write of a rank's file. `state` has what `capture` gave under `now`, and may have more."""
    return BytesWrite.pickled(for_rank(RNG_STATE, rank), state, "the random state")


def read_own(source: CheckpointSource) -> dict[str, Any] | None:
    """Return the random state that this rank's `donor` has saved. Every rank must call it."""
    return source.read_own_state(for_rank(RNG_STATE, source.donor))


def _in_use(devices: Sequence[torch.device]) -> list[torch.device]:
    """Return the accelerators to capture. A process on its own may use all GPUs, by `DataParallel` or a device map."""
    found = [device for device in devices if device.type != "cpu"]
    if found and found[0].type == "cuda" and not torch.distributed.is_initialized():
        found += [torch.device("cuda", n) for n in range(torch.cuda.device_count()) if n != (found[0].index or 0)]
    return found
