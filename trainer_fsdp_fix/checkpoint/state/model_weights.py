"""Saves and loads a model's weights, and the state that each rank keeps for itself."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from trainer_fsdp_fix.backends.base import Backend, Weight
from trainer_fsdp_fix.backends.modules import holds_data
from trainer_fsdp_fix.checkpoint.load.opening import Checkpoint
from trainer_fsdp_fix.checkpoint.load.reader import fill
from trainer_fsdp_fix.checkpoint.save.coverage import fingerprint
from trainer_fsdp_fix.checkpoint.save.pending import Draft
from trainer_fsdp_fix.checkpoint.save.writes import TensorFile, TensorWrite
from trainer_fsdp_fix.checkpoint.state.module_state import (
    _is_whole_buffer,
    _own_file,
    extra_states,
)
from trainer_fsdp_fix.errors import CheckpointError, UnsupportedSetupError
from trainer_fsdp_fix.messages import listing
from trainer_fsdp_fix.sharding.region import EMPTY
from trainer_fsdp_fix.sharding.shard import LocalShard, TensorKey

# Below this, linking saves less than it is worth to have a model in a single file.
MIN_FROZEN = 16 << 20


def model_contents(
    item: str, weights: Sequence[Weight], files: Sequence[TensorFile], rank: int, *, resumable: bool = True
) -> TensorWrite:
    """Buffers such as batch-norm statistics may differ by rank, and the model's are rank 0's."""
    if odd := [weight.name for weight in weights if not holds_data(weight.data)]:
        raise UnsupportedSetupError(
            f"{listing(odd)} cannot be saved, being quantised, sparse or on the meta device. Train ordinary tensors, "
            "or train a PEFT adapter on top of these."
        )
    shards = [
        LocalShard(TensorKey(item, weight.name), weight.spec, EMPTY, weight.data.new_empty(0))
        if rank and _is_whole_buffer(weight)
        else weight.shard(item)
        for weight in weights
    ]
    return TensorWrite(item, shards, files, f"{item}_state/rank-*.safetensors" if resumable else None)


def frozen_names(weights: Sequence[Weight]) -> set[str]:
    """The weights to keep in files of their own, which later checkpoints can link."""
    frozen = [weight for weight in weights if not (weight.trainable or weight.is_buffer)]
    return {weight.name for weight in frozen} if sum(weight.spec.nbytes for weight in frozen) >= MIN_FROZEN else set()


def checkpoint_contents(
    item: str, weights: Sequence[Weight], files: Sequence[TensorFile], rank: int
) -> list[TensorWrite]:
    """What changes, and apart from it what is frozen and shares no file with the rest."""
    frozen = frozen_names(weights)
    while frozen and (mixed := [file.sources for file in files if frozen & file.sources and file.sources - frozen]):
        frozen = frozen.difference(*mixed)
    if not frozen:
        return [model_contents(item, weights, files, rank)]
    changing, fixed = (
        model_contents(
            item,
            [w for w in weights if (w.name in frozen) == side],
            [f for f in files if bool(frozen & f.sources) == side],
            rank,
        )
        for side in (False, True)
    )
    rank_files = f"{item}_state/frozen-*.safetensors"
    return [changing, replace(fixed, name=f"{item}, frozen", rank_files=rank_files, frozen=True, supplementary=True)]


def save_model_state(
    draft: Draft, item: str, backend: Backend, weights: Sequence[Weight], files: Sequence[TensorFile]
) -> None:
    """A collective. `weights` are the ones to keep; `files` say how other people will want to find them."""
    rank = draft.ranks.rank
    for contents in checkpoint_contents(item, weights, files, rank):
        draft.write_tensors(contents)
    buffers = [weight for weight in weights if _is_whole_buffer(weight)]
    digests = [fingerprint(buffer.shard(item)) for buffer in buffers]
    main_digests = draft.ranks.broadcast("buffer digests", digests)
    own = {
        "buffers": {
            b.name: b.data.clone() for b, mine, main in zip(buffers, digests, main_digests, strict=True) if mine != main
        },
        "extra": extra_states(backend),
    }
    if any(own.values()):
        draft.write_object(_own_file(item, rank), own, "a module's extra state")


def load_weights(checkpoint: Checkpoint, item: str, backend: Backend, required: Collection[str]) -> None:
    """A collective. Nothing is changed unless the checkpoint has each `required` weight, and the model each of its."""
    shards = check_weights(checkpoint, item, backend, required)
    checkpoint.ranks.barrier("model matches")
    fill(shards, checkpoint)
    checkpoint.ranks.barrier("filled")  # A rank that has failed would never join ZeRO's refresh.
    backend.sync_compute_weights()


def check_weights(checkpoint: Checkpoint, item: str, backend: Backend, required: Collection[str]) -> list[LocalShard]:
    """The pieces that a load would fill. Raises if the model and the checkpoint do not match."""
    if not checkpoint.holds(item):
        raise CheckpointError(
            f"it holds no weights for the {item}. If a subclass wrote it, that subclass must load it."
        )
    backend.reshard()
    stored = {key.name: tensor.spec for key, tensor in checkpoint.manifest.tensors.items() if key.item == item}
    shards, problems = [], []
    for weight in backend.weights():
        name = next((name for name in weight.names if name in stored), None)
        if name is None:
            problems += [f"{weight.name} is not in the checkpoint"] if weight.name in required else []
        elif (shape := stored.pop(name).shape) != weight.spec.shape:
            problems.append(f"{name} is {list(shape)} in the checkpoint and {list(weight.spec.shape)} in the model")
        elif not weight.data.is_meta:  # cpu_ram_efficient_loading may leave that to be sent by rank 0.
            shards.append(replace(weight.shard(item), key=TensorKey(item, name)))
    problems += [f"{name} is not in the model, or is tied to another tensor there" for name in stored]
    if problems:
        raise CheckpointError(
            f"the model does not match it: {listing(problems, 8, '; ')}. Nothing was changed. "
            "Build the model as in the run that saved it, with the same resizing, ties and adapters."
        )
    return shards
