"""The DeepSpeed and accelerate configs that come with the package."""

from pathlib import Path

from trainer_fsdp_fix.report import suggestion

ZERO_CONFIGS = ("zero2", "zero3", "zero2_offload", "zero3_offload")
"""Fastest first."""


def bundled_config(name: str) -> str:
    """The path of `zero2`, `zero2_offload`, `zero3`, `zero3_offload`, `fsdp_one_node` or `fsdp_multi_node`."""
    package = Path(__file__).parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"  # In a checkout.
    paths = {path.stem: path for path in sorted(folder.iterdir()) if path.suffix in (".json", ".yaml")}
    stem = name.removesuffix(".json").removesuffix(".yaml")
    if stem not in paths:
        raise ValueError(f"there is no bundled config {name!r}.{suggestion(stem, paths)} There are {', '.join(paths)}.")
    return str(paths[stem])
