"""Keeps accelerate's own `save_state` from taking a URL for a folder on this node, which would be lost with it."""

import functools
from typing import Any

from trainer_fsdp_fix import flags, urls
from trainer_fsdp_fix.hf.patches.declaration import Lifetime, Patch

SAVE_STATE = Patch(
    "accelerate.accelerator:Accelerator.save_state",
    reason="With the flag on, refuses a URL, of which it would make a local folder named `s3:`.",
    lifetime=Lifetime.PROCESS,
)

_ADVICE = "To upload checkpoints, save them with trainer_fsdp_fix.save_state, and give the URL as the setting remote."


def refuse_urls() -> None:
    """Make `Accelerator.save_state` raise `ValueError` if the flag is on and its folder is a URL."""
    upstream = SAVE_STATE.get()

    @functools.wraps(upstream)
    def save_state(accelerator: Any, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        if flags.is_on() and accelerator.project_configuration.automatic_checkpoint_naming:
            urls.refuse_as_folder(accelerator.project_dir, "project_dir", _ADVICE)
        elif flags.is_on():
            urls.refuse_as_folder(output_dir, "output_dir", _ADVICE)
        return upstream(accelerator, output_dir, *args, **kwargs)

    SAVE_STATE.set(save_state)
