"""The safe trainers, and all that connects `Trainer` to the checkpoint manager.

`overrides` has the methods of `Trainer` that are replaced, and `adapter` the parts that they call.
"""

from typing import Any

from transformers import Seq2SeqTrainer, Trainer
from typing_extensions import Self

from trainer_fsdp_fix.config import FSDPSafeConfig
from trainer_fsdp_fix.hf.trainer.overrides import layered
from trainer_fsdp_fix.hf.trainer.registered_state import register_state


class FSDPSafeMixin:
    """Gives any `Trainer` subclass safe checkpoints: `class Mine(FSDPSafeMixin, SFTTrainer): ...`.

    The class then takes `safe_config` beside its own arguments. Its overrides of saving and loading keep working,
    wherever the mixin stands among its bases.

    Args:
        safe_config: The settings. Flags and variables override them.

    Raises:
        TypeError: If the class does not derive from `Trainer`.
        UnsupportedSetupError: If a library's version, the device or the kind of parallelism cannot be served.
    """

    safe_config: FSDPSafeConfig
    register_state = register_state

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return object.__new__(layered(cls))  # type: ignore[arg-type]

    def __init__(self, *args: Any, safe_config: FSDPSafeConfig | None = None, **kwargs: Any) -> None:
        if safe_config is not None:
            self.safe_config = safe_config
        super().__init__(*args, **kwargs)


class FSDPSafeTrainer(FSDPSafeMixin, Trainer):
    """`Trainer`, with checkpoints that are whole, exact and portable. Takes its arguments, plus `safe_config`."""


class FSDPSafeSeq2SeqTrainer(FSDPSafeMixin, Seq2SeqTrainer):
    """`Seq2SeqTrainer`, with the checkpoints of `FSDPSafeTrainer`."""
