"""A rank's random generators: Python's, NumPy's, torch's and its accelerator's."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from trainer_fsdp_fix.checkpoint.load.opening import Checkpoint
from trainer_fsdp_fix.formats.filenames import for_rank

RandomState = dict[str, Any]


def capture(devices: Sequence[torch.device] = ()) -> RandomState:
    """In types that `weights_only` loading accepts."""
    kind, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
        "cpu": torch.get_rng_state(),
        "devices": [(d.type, torch.get_device_module(d).get_rng_state(d)) for d in _in_use(devices)],
    }


def restore(state: RandomState, devices: Sequence[torch.device] = ()) -> None:
    """A device's state follows the rank, not the device's index, which may have changed."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    for device, (kind, saved) in zip(_in_use(devices), state["devices"], strict=False):
        if device.type == kind:
            torch.get_device_module(device).set_rng_state(saved, device)


def comparable(state: RandomState) -> tuple[Any, ...]:
    return state["python"], state["numpy"], state["cpu"].tolist(), [one.tolist() for _, one in state["devices"]]


def file_of(rank: int) -> str:
    return for_rank("rng/rank-*.pt", rank)


def read_own(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """What this rank saved. New ranks take the old ones' in turn, so ranks that drew in step still do."""
    return checkpoint.read(file_of(checkpoint.ranks.rank % checkpoint.manifest.info.get("ranks", 1)))


def _in_use(devices: Sequence[torch.device]) -> list[torch.device]:
    """A process on its own may draw from every GPU, through `DataParallel` or a device map."""
    found = [device for device in devices if device.type != "cpu"]
    if found and found[0].type == "cuda" and not torch.distributed.is_initialized():
        found += [torch.device("cuda", n) for n in range(torch.cuda.device_count()) if n != (found[0].index or 0)]
    return found
