"""The names of the files in a checkpoint."""

NAME = "fsdp_safe.json"


def for_rank(pattern: str, rank: int) -> str:
    return pattern.replace("*", f"{rank:05d}")


ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")

NON_ADAPTER_FILE = "non_adapter_weights.safetensors"
"""Ours, for what is trained beside an adapter."""


TRAINER_STATE = "trainer_state.json"
