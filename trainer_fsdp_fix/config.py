"""The settings of this package."""

import math
from dataclasses import dataclass
from typing import Literal

import torch

_EXPORT_DTYPES = {
    torch.float32: ("float32", "fp32", "float"),
    torch.bfloat16: ("bfloat16", "bf16"),
    torch.float16: ("float16", "fp16", "half"),
}


@dataclass(frozen=True, kw_only=True)
class FSDPSafeConfig:
    """Settings for `FSDPSafeTrainer`. The defaults suit most runs.

    Attributes:
        async_save: Whether checkpoints are written in the background. Every save blocks for now, so `True` is refused.
        copies: How many storage domains keep each file when the nodes share no disk. `"auto"` is two.
        fallback: When to train with DeepSpeed instead of FSDP. There is no fallback yet: `"auto"` or `"never"`.
        timeout: Seconds to wait for another rank before giving up.
        export_dtype: The precision that `save_model` writes. Checkpoints always keep the precision of the run.
        allow_fresh_optimizer: If a checkpoint has no optimizer state that fits, resume with a new optimizer and schedule.
        enable_jit_checkpoint: Save and stop on SIGTERM or SIGUSR1. For transformers 4.57, which lacks that argument.
    """

    async_save: bool | Literal["auto"] = "auto"
    copies: int | Literal["auto"] = "auto"
    fallback: str = "auto"
    timeout: float = 1800
    export_dtype: torch.dtype | str | None = None
    allow_fresh_optimizer: bool = False
    enable_jit_checkpoint: bool = False

    def __post_init__(self) -> None:
        if self.async_save not in ("auto", False):
            raise ValueError(f'async_save={self.async_save!r} is not available: saves block. Use "auto" or False.')
        if self.copies != "auto" and (type(self.copies) is not int or self.copies < 1):
            raise ValueError(f'copies must be "auto" or a whole number from 1 up, not {self.copies!r}.')
        if self.fallback not in ("auto", "never"):
            raise ValueError(f'fallback={self.fallback!r} is not available. Use "auto" or "never".')
        if type(self.timeout) not in (int, float) or not 0 < self.timeout < math.inf:
            raise ValueError(f"timeout must be a positive number of seconds, not {self.timeout!r}.")
        for name in ("allow_fresh_optimizer", "enable_jit_checkpoint"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        parse_dtype(self.export_dtype)

    @property
    def copy_count(self) -> int:
        """`copies` as a number. A shared disk is one storage domain, and holds one copy whatever this says."""
        return 2 if self.copies == "auto" else self.copies


def parse_dtype(value: torch.dtype | str | None) -> torch.dtype | None:
    """The floating-point type that `value` names: `torch.bfloat16`, `"bfloat16"`, `"BF16"` and so on."""
    if value is None:
        return None
    name = str(value).strip().lower().removeprefix("torch.")
    for dtype, spellings in _EXPORT_DTYPES.items():
        if name in spellings:
            return dtype
    raise ValueError(f'export_dtype must be "bf16", "fp16", "fp32" or None, not {value!r}.')
