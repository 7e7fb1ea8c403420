"""Gives the tensors of a foreign checkpoint the names that they have in a live model and optimizer."""

from collections.abc import Iterable, Mapping

from trainer_fsdp_fix.backends.optimizer import LiveOptimizer
from trainer_fsdp_fix.checkpoint.load import external
from trainer_fsdp_fix.checkpoint.load.opening import Checkpoint
from trainer_fsdp_fix.hf.weights.hub_files import ModelFilesCache
from trainer_fsdp_fix.hf.weights.key_mapping import match
from trainer_fsdp_fix.hf.weights.live_model import LiveModel
from trainer_fsdp_fix.sharding.shard import TensorKey


def required_weights(checkpoint: Checkpoint, item: str, model: LiveModel, files_cache: ModelFilesCache) -> set[str]:
    """A collective: the weights that a load must find. From here on, a foreign checkpoint lists its own by name."""
    model_files = files_cache.of(model, checkpoint.ranks, item=item, hub=bool(checkpoint.external))
    if not (checkpoint.external and checkpoint.holds(item)):
        required = {weight.name for weight in model.to_keep(model_files.sources)}
        model.remember_trained(key.name for key in checkpoint.manifest.tensors if key.item == item)
        return required
    saved = checkpoint.external.weights[item]
    tensors, unexpected, optional = match(saved, model, model_files)
    # The unexpected ones are listed too, so that the check names them.
    tensors |= {name: saved.tensors[name] for name in unexpected if name in saved.tensors}
    checkpoint.manifest.tensors.update({TensorKey(item, name): tensor for name, tensor in tensors.items()})
    # Others keep nothing of a model with adapters but those.
    return {weight.name for weight in model.weights if weight.trainable or not model.has_adapters} - optional


def name_optimizer(
    checkpoint: Checkpoint,
    item: str,
    live: LiveOptimizer,
    models: Mapping[str, LiveModel],
    orders: Iterable[external.Groups] = (),
) -> None:
    """`models` go by the prefix of their names. `orders` are further groups that the saved indices may refer to."""
    if not (checkpoint.external and checkpoint.holds(item)):
        return
    weights = {prefix + weight.name: weight for prefix, model in models.items() for weight in model.weights}
    names = live.names
    prefix = max((prefix for prefix in models if all(name.startswith(prefix) for name in names)), key=len, default="")
    own = [[group.names for group in live.groups]] if live.keeps_order else []
    in_one_group = [[name for name, weight in weights.items() if weight.trainable and name in names]]
    with_frozen = [[name for name, weight in weights.items() if not weight.is_buffer and name.startswith(prefix)]]
    shapes = {name: weight.spec.shape for name, weight in weights.items()}
    saved = checkpoint.external.optimizers[item]
    summary, slots = external.named_optimizer(saved, item, shapes, [*own, *orders, in_one_group, with_frozen], prefix)
    checkpoint.objects[f"{item}/state.pt"] = summary
    checkpoint.manifest.tensors.update(slots)
