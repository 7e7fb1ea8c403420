"""Recognises flat slices: one rank's part of a matrix, which FSDP1 leaves in a file when a gather did not happen.

A flat slice is a vector, but so is a norm's weight. A caller that has the model compares the shapes with the model's.
The functions here guess from the file alone.
"""

from collections.abc import Callable, Sequence

from trainer_fsdp_fix.errors import DamagedCheckpointError
from trainer_fsdp_fix.formats.external.base import StoredWeights
from trainer_fsdp_fix.formats.filenames import ADAPTER_FILES

SliceFinder = Callable[[StoredWeights], list[str]]
"""Returns the names of the stored tensors that are flat slices."""


def evident_slices(weights: StoredWeights) -> list[str]:
    """Return the tensors that no whole model has: FSDP's flat parameters, and empty slices of weights."""
    return [
        name
        for name, tensor in weights.tensors.items()
        if name.endswith("_flat_param") or (name.endswith(".weight") and tensor.spec.shape == (0,))
    ]


def likely_slices(weights: StoredWeights) -> list[str]:
    """Return the weight vectors that are too long to be a norm's, being longer than any side of any matrix.

    A vector with a bias of the same length is taken for a norm's in any case.
    """
    shapes = {name: tensor.spec.shape for name, tensor in weights.tensors.items()}
    vectors = {name: shape[0] for name, shape in shapes.items() if name.endswith(".weight") and len(shape) == 1}
    sides = [side for shape in shapes.values() if len(shape) > 1 for side in shape]
    if not sides and weights.source in ADAPTER_FILES:  # An adapter may train nothing but norms.
        return []
    widest = max(sides, default=min(vectors.values(), default=0))
    return [
        name
        for name, length in vectors.items()
        if length > widest and shapes.get(name.removesuffix("weight") + "bias") != (length,)
    ]


def refuse_slices(weights: StoredWeights, names: Sequence[str]) -> None:
    """Raise if `names`, the flat slices among `weights`, is not empty."""
    if names:
        name = max(names, key=lambda name: weights.tensors[name].spec.numel)
        raise DamagedCheckpointError(
            f"{weights.source} holds a flat slice of one rank where whole weights belong: "
            f"{name} has shape {list(weights.tensors[name].spec.shape)}."
        )
