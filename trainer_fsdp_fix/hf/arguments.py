"""The flags as a dataclass, for scripts that want them explicit."""

from dataclasses import dataclass, field
from typing import Any

from trainer_fsdp_fix import flags
from trainer_fsdp_fix.config import FSDPSafeConfig
from trainer_fsdp_fix.hf import install


def _option(name: str) -> Any:
    may_stand_alone = {"nargs": "?", "const": True} if name in flags.SWITCHES else {}
    return field(default=None, metadata={"help": flags.HELP[name], **may_stand_alone})


@dataclass(kw_only=True)
class FSDPSafeArguments:
    """Give it to `HfArgumentParser` beside `TrainingArguments`, or put it first among the bases of your own.

    If any of its fields is set, the trainers that the script makes afterwards are safe, with these settings.
    """

    fsdp_safe: bool | None = _option("fsdp_safe")
    fsdp_safe_async_save: str | None = _option("fsdp_safe_async_save")
    fsdp_safe_copies: str | None = _option("fsdp_safe_copies")
    fsdp_safe_fallback: str | None = _option("fsdp_safe_fallback")
    fsdp_safe_fallback_gpus: str | None = _option("fsdp_safe_fallback_gpus")
    fsdp_safe_timeout: float | None = _option("fsdp_safe_timeout")
    fsdp_safe_export_dtype: str | None = _option("fsdp_safe_export_dtype")
    fsdp_safe_allow_fresh_optimizer: bool | None = _option("fsdp_safe_allow_fresh_optimizer")
    fsdp_safe_enable_jit_checkpoint: bool | None = _option("fsdp_safe_enable_jit_checkpoint")
    fsdp_safe_check_layout: bool | None = _option("fsdp_safe_check_layout")

    def __post_init__(self) -> None:
        flags.record(vars(self))
        if flags.is_on():
            install.install()
        getattr(super(), "__post_init__", lambda: None)()

    def to_config(self) -> FSDPSafeConfig:
        return flags.apply(flags.read(vars(self)), FSDPSafeConfig())
