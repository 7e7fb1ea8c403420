"""The names of the files in a checkpoint. In a pattern, `*` stands for a rank. docs/format.md lists their contents."""

import re

MANIFEST = "fsdp_safe.json"
RNG_STATE = "rng/rank-*.pt"
LOOP_STATE = "loop/rank-*.pt"
"""A custom loop's schedulers, loss scaler and registered objects."""
NON_ADAPTER_FILE = "non_adapter_weights.safetensors"
"""The weights that are trained beside a PEFT adapter."""

# As transformers and PEFT name them.
TRAINER_STATE = "trainer_state.json"
TRAINING_ARGS = "training_args.bin"
SCHEDULER = "scheduler.pt"
SCALER = "scaler.pt"
WHOLE_OPTIMIZER = "optimizer.pt"
CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
MODEL_FILE = "model.safetensors"
MODEL_INDEX = "model.safetensors.index.json"
MODEL_ENTRY_FILES = (MODEL_FILE, MODEL_INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
"""The files that `from_pretrained` looks for, in its order."""


def for_rank(pattern: str, rank: int) -> str:
    """Return the path of one rank's file: `rng/rank-00003.pt` for `rng/rank-*.pt`."""
    return pattern.replace("*", f"{rank:05d}")


def rank_of(path: str) -> int | None:
    """Return the rank that wrote a file named `rank-N`, or `None` for any other file."""
    match = re.search(r"rank-(\d+)\.", path)
    return int(match[1]) if match else None


def state_folder(model: str) -> str:
    """Return the folder, with a trailing slash, for the state of a model that `from_pretrained` does not read."""
    return f"{model}_state/"


def weight_shards(model: str) -> str:
    """Return the pattern of the files for weights that the files of `from_pretrained` do not hold exactly."""
    return f"{state_folder(model)}rank-*.safetensors"


def frozen_shards(model: str) -> str:
    """Return the pattern of the files that take the place of `weight_shards` for frozen weights."""
    return f"{state_folder(model)}frozen-*.safetensors"


def master_shards(model: str) -> str:
    """Return the pattern of the files for ZeRO's master weights."""
    return f"{state_folder(model)}masters-*.safetensors"


def module_state(model: str) -> str:
    """Return the pattern of the files for each rank's own buffers and modules' extra state."""
    return f"{state_folder(model)}own-*.pt"


def object_state(item: str) -> str:
    """Return the pattern of the files for a registered object or generator."""
    return f"{state_folder(item)}object-*.pt"


def base_fingerprints(model: str) -> str:
    """Return the file that describes the frozen weights which an adapter's checkpoint leaves out."""
    return f"{state_folder(model)}base.json"


def optimizer_metadata(optimizer: str) -> str:
    """Return the file with an optimizer's class, parameter groups and step counts."""
    return f"{optimizer}/state.pt"


def optimizer_shards(optimizer: str) -> str:
    """Return the pattern of the files for an optimizer's element-wise state."""
    return f"{optimizer}/rank-*.safetensors"


def optimizer_per_rank(optimizer: str) -> str:
    """Return the pattern of the files for optimizer state that only the same layout can load."""
    return f"{optimizer}/rank-*.pt"


def tensors_beside(path: str) -> str:
    """Return the file with the tensors that one of the files of `optimizer_per_rank` has placeholders for."""
    return f"{path.removesuffix('.pt')}.own.safetensors"
