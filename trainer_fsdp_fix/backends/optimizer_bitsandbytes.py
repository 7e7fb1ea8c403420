"""What is special about the optimizers of bitsandbytes, which this package never imports.

Their moments are `state1` and `state2`, in fp32 or as bytes with a scale for each block. A paged optimizer keeps the
large ones in unified memory, which torch takes for host memory and the GPU's kernels can read.
"""

from collections.abc import Mapping
from typing import Any

import torch

_PACKAGE = "bitsandbytes."
_MOMENTS = ("state1", "state2")
# bitsandbytes pages the moments of parameters with at least this many elements.
_MIN_PAGED = 100_000


def is_bitsandbytes(optimizer: object) -> bool:
    """Return whether an optimizer is one of bitsandbytes', or of a subclass that saves and loads in the same way."""
    kind: Any = type(optimizer)
    return kind.load_state_dict.__module__.startswith(_PACKAGE) and (
        kind.state_dict is torch.optim.Optimizer.state_dict or kind.state_dict.__module__.startswith(_PACKAGE)
    )


def new_moment(optimizer: Any, param: torch.Tensor, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    """Return zeros for a moment of `param`, in unified memory if the optimizer would have put them there."""
    if param.numel() < _MIN_PAGED:
        return torch.zeros(shape, dtype=dtype, device=param.device)
    like = torch.empty((), device=param.device).expand(shape)  # AdEMAMix's first moment has another shape than `param`.
    return optimizer.get_state_buffer(like, dtype)


def load_state_dict(optimizer: Any, state_dict: Mapping[str, Any]) -> None:
    """Load a state dict, and keep paged moments paged. The optimizer's own method would move them all to the GPU."""
    before = dict(optimizer.state)
    optimizer.load_state_dict(state_dict, move_to_device=False)
    for param, state in optimizer.state.items():
        for slot, value in state.items():
            if slot in _MOMENTS and optimizer.is_paged and value.is_contiguous():
                memory = before.get(param, {}).get(slot)  # Unified memory is never freed, so it has to be reused.
                if memory is None or (memory.shape, memory.dtype) != (value.shape, value.dtype):
                    memory = new_moment(optimizer, param, value.shape, value.dtype)
                state[slot] = memory.copy_(value)
            elif isinstance(value, torch.Tensor):
                state[slot] = value.to(param.device)
