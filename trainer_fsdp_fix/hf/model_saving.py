"""Puts a model's weights into a checkpoint, for the trainer and for custom loops alike."""

from torch import nn

from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.checkpoint.base_weights import save_fingerprints
from trainer_fsdp_fix.checkpoint.draft import Draft
from trainer_fsdp_fix.checkpoint.master_weights import save_masters, view_to_publish
from trainer_fsdp_fix.checkpoint.model_state import save_model_state
from trainer_fsdp_fix.cluster.ranks import Ranks
from trainer_fsdp_fix.hf.layout import Layout
from trainer_fsdp_fix.hf.model import LiveModel


def model_to_save(module: nn.Module, ranks: Ranks) -> LiveModel:
    """The weights that `from_pretrained` should find in a checkpoint. Every rank must call it."""
    return LiveModel(view_to_publish(backend_of(module), ranks))


def save_weights(draft: Draft, owner: str, model: LiveModel, layout: Layout) -> None:
    """Write what `model_to_save` gave, and all else that a resume needs of the model. Every rank must call it."""
    draft.info.setdefault("backend", model.backend.describe())
    kept = model.to_keep(layout.sources)
    save_model_state(draft, owner, model.backend, kept, layout.files)
    left_out = set(model.weights).difference(kept)
    save_fingerprints(draft, owner, [weight for weight in model.weights if weight in left_out and not weight.is_buffer])
    if masters := model.backend.masters:
        save_masters(draft, owner, masters)
