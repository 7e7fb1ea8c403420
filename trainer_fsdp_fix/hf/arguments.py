"""The flags as a dataclass, for scripts that want them explicit."""

import dataclasses
from typing import Any

from trainer_fsdp_fix import flags
from trainer_fsdp_fix.config import FSDPSafeConfig
from trainer_fsdp_fix.hf import install

_FlagFields: Any = dataclasses.make_dataclass(
    "_FlagFields",
    [
        (flag.name, flag.argparse_type | None, dataclasses.field(default=None, metadata=flag.argparse_options))
        for flag in flags.FLAGS.values()
    ],
    namespace={"__module__": __name__},
    kw_only=True,
)


@dataclasses.dataclass(kw_only=True)
class FSDPSafeArguments(_FlagFields):
    """The `--fsdp_safe` flags as a dataclass for `HfArgumentParser`.

    Give it to the parser beside `TrainingArguments`, or put it first among the bases of your own arguments class. If an
    instance turns the flag on, it calls `install`, so the trainers that the script makes afterwards write safe
    checkpoints with these settings. Every field is keyword-only and defaults to `None`, which means not given.

    Args:
        fsdp_safe: Whether to turn the flag on. If it is not given, any of the settings turns it on.
        fsdp_safe_<setting>: One field for each setting of `FSDPSafeConfig`, such as `fsdp_safe_timeout`. A value may be
            spelt as on the command line.

    Raises:
        ValueError: A setting has an invalid value.
    """

    def __post_init__(self) -> None:
        flags.record(vars(self))
        if flags.is_on():
            install.install()
        if hasattr(super(), "__post_init__"):  # `TrainingArguments` may follow among the bases.
            super().__post_init__()

    def to_config(self) -> FSDPSafeConfig:
        """Convert these fields to settings.

        Returns:
            The default settings, overridden by the fields that are set. `FSDP_SAFE_*` variables play no part.
        """
        return flags.apply(flags.read(vars(self)), FSDPSafeConfig())
