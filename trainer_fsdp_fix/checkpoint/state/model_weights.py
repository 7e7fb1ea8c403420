"""Saves and loads a model's weights: its parameters and persistent buffers."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from typing_extensions import override

from trainer_fsdp_fix.backends.base import Backend, Weight
from trainer_fsdp_fix.backends.modules import holds_data
from trainer_fsdp_fix.backends.quantization import with_packed_marked
from trainer_fsdp_fix.checkpoint.load.reader import Load, Reader
from trainer_fsdp_fix.checkpoint.load.source import CheckpointSource
from trainer_fsdp_fix.checkpoint.save.writes import TensorFile, TensorWrite
from trainer_fsdp_fix.checkpoint.state.item import Restore, StatefulItem
from trainer_fsdp_fix.checkpoint.state.module_state import is_whole_buffer
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError, UnsupportedSetupError
from trainer_fsdp_fix.formats import filenames
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.messages import listing
from trainer_fsdp_fix.sharding.region import EMPTY
from trainer_fsdp_fix.sharding.shard import LocalShard, TensorKey

# Below this many frozen bytes, keeping the model in a single file is worth more than hard-linking the frozen part.
MIN_FROZEN = 16 << 20


class WeightMapping(NamedTuple):
    """A checkpoint's weights under the names of a live model, and the live weights that must be among them."""

    tensors: Mapping[str, StoredTensor]
    required: Collection[str]


@dataclass(frozen=True)
class ModelWeights(StatefulItem):
    """The weights of one model."""

    name: str
    backend: Backend
    weights: Sequence[Weight] | None = None
    """The weights to save. By default, all."""
    files: Sequence[TensorFile] = ()
    """The files in which other programs expect them. Whatever these do not hold exactly is saved as shards."""
    mapping: Callable[[CheckpointSource], WeightMapping] | None = None
    """Finds the weights for a load. By default, each must be stored under its live name."""

    @override
    def writes(self, ranks: Ranks) -> list[TensorWrite]:
        """Return one write for what training changes, and another for any frozen weights that can be linked."""
        weights = self._all_weights() if self.weights is None else self.weights
        frozen, rank_files = self._linkable(weights), filenames.weight_shards(self.name)
        changing = [weight for weight in weights if weight.name not in frozen]
        changing_files = [file for file in self.files if not frozen & file.sources]
        shards = shards_to_write(self.name, changing, ranks.rank)
        writes = [
            TensorWrite(
                self.name,
                shards,
                changing_files,
                rank_files,
                may_be_infinite={weight.name for weight in changing if not weight.trainable},
                packed={weight.name for weight in changing if weight.is_packed},
                backend=self.backend.label(),
            )
        ]
        if frozen:
            shards = shards_to_write(self.name, [weight for weight in weights if weight.name in frozen], ranks.rank)
            files, rank_files = [f for f in self.files if frozen & f.sources], filenames.frozen_shards(self.name)
            writes.append(
                TensorWrite(f"{self.name}, frozen", shards, files, rank_files, frozen=True, supplementary=True)
            )
        return writes

    @override
    def prepare_load(self, source: CheckpointSource) -> Restore:
        if not source.holds(self.name):
            raise CheckpointError(
                f"it holds no weights for the {self.name}. If a subclass wrote it, that subclass must load it."
            )
        mapping = self.mapping(source) if self.mapping else self._by_live_names(source)
        pairs, problems = pair_weights(self._all_weights(), mapping)
        if problems:
            raise CheckpointError(
                f"the model does not match it: {listing(problems, 8, '; ')}. Nothing was changed. "
                "Build the model as in the run that saved it, with the same resizing, ties and adapters."
            )
        # With cpu_ram_efficient_loading, a weight may be on the meta device until rank 0 sends it.
        loads = [Load(weight.shard(self.name), tensor) for weight, tensor in pairs if not weight.data.is_meta]

        def restore() -> None:
            Reader(source.files).load(loads)
            source.ranks.barrier("weights loaded")  # A rank that has failed would never join ZeRO's collective.
            self.backend.sync_compute_weights()

        return restore

    def _all_weights(self) -> list[Weight]:
        self.backend.reshard()
        return with_packed_marked(self.backend.model, self.backend.weights())

    def _by_live_names(self, source: CheckpointSource) -> WeightMapping:
        return WeightMapping(source.weights(self.name).tensors, {weight.name for weight in self._all_weights()})

    def _linkable(self, weights: Sequence[Weight]) -> set[str]:
        """Return the frozen weights that share no file with a weight that changes."""
        frozen = frozen_names(weights)
        while mixed := [file.sources for file in self.files if frozen & file.sources and file.sources - frozen]:
            frozen = frozen.difference(*mixed)
        return frozen


def shards_to_write(item: str, weights: Sequence[Weight], rank: int) -> list[LocalShard]:
    """Return this rank's shards of some weights. Buffers may differ by rank, so only rank 0's are included."""
    if odd := [weight.name for weight in weights if not holds_data(weight.data)]:
        raise UnsupportedSetupError(
            f"{listing(odd)} cannot be saved, being quantised, sparse or on the meta device. Train ordinary tensors, "
            "or train a PEFT adapter on top of these."
        )
    shards = []
    for weight in weights:
        if rank != 0 and is_whole_buffer(weight):
            shards.append(LocalShard(TensorKey(item, weight.name), weight.spec, EMPTY, weight.data.new_empty(0)))
        else:
            shards.append(weight.shard(item))
    return shards


def frozen_names(weights: Sequence[Weight]) -> set[str]:
    """Return the weights to keep in files of their own, which later checkpoints can link."""
    frozen = [weight for weight in weights if not (weight.trainable or weight.is_buffer)]
    return {weight.name for weight in frozen} if sum(weight.spec.nbytes for weight in frozen) >= MIN_FROZEN else set()


def fits(tensor: StoredTensor, weight: Weight) -> bool:
    """Return whether a stored tensor can be loaded into a weight. A load casts, which a packed weight must not be."""
    return tensor.spec == weight.spec if weight.is_packed else tensor.spec.shape == weight.spec.shape


def pair_weights(
    weights: Sequence[Weight], mapping: WeightMapping
) -> tuple[list[tuple[Weight, StoredTensor]], list[str]]:
    """Pair each live weight with its stored tensor. Also returns a description of each mismatch."""
    unused, pairs, problems = dict(mapping.tensors), [], []
    for weight in weights:
        name = next((name for name in weight.names if name in unused), None)
        if name is None:
            if weight.name in mapping.required:
                problems.append(f"{weight.name} is not in the checkpoint")
            continue
        tensor = unused.pop(name)
        if fits(tensor, weight):
            pairs.append((weight, tensor))
        elif weight.is_packed:
            problems.append(f"{name} is {tensor.spec} in the checkpoint, and quantised as {weight.spec} in the model")
        else:
            stored, live = list(tensor.spec.shape), list(weight.spec.shape)
            problems.append(f"{name} is {stored} in the checkpoint and {live} in the model")
    problems += [f"{name} is not in the model, or is tied to another tensor there" for name in unused]
    return pairs, problems
