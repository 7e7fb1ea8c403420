"""Builds the model that a `config.json` describes, with an error that names the entry if it cannot be built."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from transformers import PretrainedConfig

from trainer_fsdp_fix.errors import NoCheckpointError
from trainer_fsdp_fix.hf.weights.from_config import meta_model
from trainer_fsdp_fix.messages import listing

# By the last word of an entry's name. Even without data, each of these takes time to build.
_LIMITS = {"layer": 2048, "layers": 2048, "experts": 65536}
_IS_A_SIZE = re.compile(r"num_\w+|[nd]_\w+|\w+_(size|dim|layers|embeddings)")
# Any other size may be 0 or -1, for a part that a model does without.
_MUST_BE_POSITIVE = ("num_hidden_layers", "n_layer", "hidden_size", "vocab_size", "num_attention_heads")


def described_model(name: str) -> Any:
    """Return the model of a Hub name or a folder, on the meta device. Only its config is read.

    Raises:
        NoCheckpointError: There is no config, an entry has a wrong value, or transformers does not know the model.
    """
    sizes: dict[str, Any] = {}
    try:
        sizes = dict(_sizes_in(PretrainedConfig.get_config_dict(name)[0]))
        for path, value in sizes.items():
            _check_size(path, value)
        return meta_model(name)
    except Exception as error:  # A model's constructor may raise anything for a value that it does not expect.
        # The first paragraph has the cause. What follows is advice on upgrading, or a list of all models.
        cause = " ".join(str(error).partition("\n\n")[0].split())[:400] or type(error).__name__
        nulls = listing(path for path, value in sizes.items() if value is None)
        hint = f" (null in its config.json: {nulls})" if nulls and isinstance(error, TypeError) else ""
        raise NoCheckpointError(f"no model config can be read from {name}: {cause}{hint}") from error


def _sizes_in(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted path and the value of each entry that is named like a size, also in the configs of parts."""
    for key, value in config.items():
        if isinstance(value, dict) and key.endswith("_config"):
            yield from _sizes_in(value, f"{prefix}{key}.")
        elif _IS_A_SIZE.fullmatch(key):
            yield prefix + key, value


def _check_size(path: str, value: object) -> None:
    key = path.rpartition(".")[2]
    found = f"{path} is {json.dumps(value)} in its config.json"
    if isinstance(value, str) and re.fullmatch(r"[\d\s.,+-]*", value):
        raise ValueError(f"{found}. Write a number, without quotes.")
    if key in _MUST_BE_POSITIVE and isinstance(value, int | float) and (type(value) is not int or value < 1):
        raise ValueError(f"{found}. Write a whole number from 1 up.")
    limit = _LIMITS.get(key.rpartition("_")[2])
    if limit and isinstance(value, int) and value > limit:
        raise ValueError(f"{found}, and the limit is {limit}.")
