"""What the trainer and custom loops share in saving a model: its weights, masters and the fingerprints of its base."""

from torch import nn

from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.checkpoint.load.opening import Checkpoint
from trainer_fsdp_fix.checkpoint.save.pending import Draft
from trainer_fsdp_fix.checkpoint.state import frozen_base
from trainer_fsdp_fix.checkpoint.state.frozen_base import BaseFingerprints
from trainer_fsdp_fix.checkpoint.state.master_weights import save_masters, view_to_publish
from trainer_fsdp_fix.checkpoint.state.model_weights import save_model_state
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.hf.weights.hub_files import ModelFiles
from trainer_fsdp_fix.hf.weights.live_model import LiveModel


def model_to_save(module: nn.Module, ranks: Ranks) -> LiveModel:
    """The weights that `from_pretrained` should find in a checkpoint. Every rank must call it."""
    model = LiveModel(view_to_publish(backend_of(module), ranks))
    model.remember_trained()
    return model


def save_weights(draft: Draft, item: str, model: LiveModel, model_files: ModelFiles, base: BaseFingerprints) -> None:
    """Write what `model_to_save` gave, and all else that a resume needs of the model. Every rank must call it."""
    draft.info.setdefault("backend", model.backend.label())
    save_model_state(draft, item, model.backend, model.to_keep(model_files.sources), model_files.files)
    if fingerprints := base.fingerprints(item, model.left_out(model_files.sources), draft.ranks):
        draft.write_bytes(frozen_base.file_of(item), fingerprints)
    if masters := model.backend.masters:
        save_masters(draft, item, masters)


def check_base(checkpoint: Checkpoint, item: str, model: LiveModel, base: BaseFingerprints) -> None:
    """Raise if an adapter was saved for other frozen weights than the wrapped model has. Every rank must call it."""
    path = frozen_base.file_of(item)
    if path in checkpoint.locations:
        base.check(item, checkpoint.path_of(path).read_bytes(), model.weights, checkpoint.ranks)
