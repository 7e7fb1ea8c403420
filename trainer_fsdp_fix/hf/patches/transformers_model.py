"""Temporary patches for building and saving a transformers model."""

import contextlib

import transformers
import transformers.integrations.deepspeed
from torch import nn

from trainer_fsdp_fix.hf.patches.scoped import replaced


def without_zero_init() -> contextlib.AbstractContextManager[None]:
    """Under ZeRO-3, transformers would partition a model that is built only to be looked at."""
    return replaced(transformers.integrations.deepspeed, "_hf_deepspeed_config_weak_ref", None)


def writing_here(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """transformers 5 writes on global rank 0 only, even with `save_on_each_node`."""
    return replaced(model, "should_save_on_this_rank", lambda is_main_process: is_main_process)


def without_progress_bars() -> contextlib.AbstractContextManager[None]:
    """`disable_progress_bar` would also change the Hub's setting, and could not put it back."""
    return replaced(transformers.utils.logging, "_tqdm_active", False)
