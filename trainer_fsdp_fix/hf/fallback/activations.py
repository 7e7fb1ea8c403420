"""Estimates the memory that a transformer's activations and logits take, from the shapes of its matrices."""

from dataclasses import dataclass

from trainer_fsdp_fix.hf.fallback.memory_estimate import FP32_BYTES

# A layer saves the inputs and outputs of its matrices for the backward pass, and a quarter as much again for its norms
# and its activation function. This assumes an attention kernel that keeps no scores, as SDPA and FlashAttention do.
_SAVED_PER_FEATURE = 1.25


@dataclass(frozen=True)
class TokenWidths:
    """How many values one token has in each part of a model."""

    layers: int
    hidden: int
    features: float
    """The inputs and outputs of all matrices in the layers that it passes through."""
    keys: int
    """The width of its attention keys in one layer, which is also that of its attention values."""
    logits: int


@dataclass(frozen=True)
class Batch:
    """One micro-batch on one GPU."""

    size: int
    sequence_length: int

    @property
    def tokens(self) -> int:
        return self.size * self.sequence_length


def training_activations(widths: TokenWidths, batch: Batch, value_bytes: int, *, checkpointing: bool) -> float:
    """Return the bytes of activations and logits at the start of the backward pass, where they are at their largest."""
    saved = _SAVED_PER_FEATURE * widths.features * value_bytes
    loss = 3 * FP32_BYTES * widths.logits  # The log-probabilities, their gradient and that of the logits.
    if not checkpointing:
        return batch.tokens * (saved + loss)
    # Only each layer's input is saved. The loss is gone by the time that a layer is run again.
    return batch.tokens * (widths.layers * widths.hidden * value_bytes + max(loss, saved / widths.layers))


def inference_activations(widths: TokenWidths, batch: Batch, value_bytes: int) -> float:
    """Return the bytes of the key-value cache, one layer's activations and the logits of a forward pass."""
    cache = 2 * widths.layers * widths.keys
    return batch.tokens * (cache + widths.features / widths.layers + widths.logits) * value_bytes
