"""Temporary patches for building and saving a transformers model."""

import contextlib

from torch import nn

from trainer_fsdp_fix.hf.patches.declaration import Lifetime, Patch, Versions

ZERO_CONFIG = Patch(
    "transformers.integrations.deepspeed:_hf_deepspeed_config_weak_ref",
    reason="`None` while the weights and buffers that a checkpoint lacks are made. Under ZeRO-3, transformers would "
    "partition the temporary modules that make them.",
    lifetime=Lifetime.BLOCK,
)
SAVES_ON_THIS_RANK = Patch(
    "transformers:PreTrainedModel.should_save_on_this_rank",
    reason="Lets `save_pretrained` write on the rank that calls it. It would write on rank 0 only, even with "
    "`save_on_each_node`.",
    versions=Versions("transformers", since="5.15.dev0"),
    lifetime=Lifetime.BLOCK,
)
PROGRESS_BARS = Patch(
    "transformers.utils.logging:_tqdm_active",
    reason="`False` while `save_pretrained` writes a model's config files. The public `disable_progress_bar` also "
    "changes the Hub's setting, and cannot put it back.",
    lifetime=Lifetime.BLOCK,
)


def without_zero_init() -> contextlib.AbstractContextManager[None]:
    """Hide the DeepSpeed config from transformers for a block, so that it works on whole tensors under ZeRO-3."""
    return ZERO_CONFIG.replaced(None)


def writing_here(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Let `model.save_pretrained` write on this rank for a block, whichever rank it is."""
    return SAVES_ON_THIS_RANK.replaced(lambda is_main_process: is_main_process, on=model)


def without_progress_bars() -> contextlib.AbstractContextManager[None]:
    """Hide the progress bars of transformers for a block."""
    return PROGRESS_BARS.replaced(False)
