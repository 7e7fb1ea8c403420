"""The names that live state and stored state have in common."""

from typing import Any


def prefix_of(item: str) -> str:
    """Tells one model's parameters from another's in an optimizer."""
    return "" if item == "model" else f"{item}:"


MODEL, OPTIMIZER = "model", "optimizer"


def numbered(kind: str, index: int) -> str:
    return f"{kind}_{index}" if index else kind


# The attribute under which torch.compile, activation checkpointing and FSDP1 keep the module that they wrap.
WRAPPED_ATTRIBUTES = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


_WRAPPERS = ("_fsdp_wrapped_module.", "_checkpoint_wrapped_module.", "_orig_mod.")


def plain_name(name: Any) -> Any:
    for wrapper in _WRAPPERS if isinstance(name, str) else ():
        name = name.replace(wrapper, "")
    return name
