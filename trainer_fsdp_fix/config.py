"""The settings of this package."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from trainer_fsdp_fix import urls
from trainer_fsdp_fix.durations import seconds_in
from trainer_fsdp_fix.messages import suggestion

if TYPE_CHECKING:
    import torch

_DTYPE_SPELLINGS = {
    "float32": ("float32", "fp32", "float"),
    "bfloat16": ("bfloat16", "bf16"),
    "float16": ("float16", "fp16", "half"),
}

_SWITCHES = (
    "allow_fresh_optimizer",
    "enable_jit_checkpoint",
    "check_layout",
    "auto_resume",
    "keep_global_batch",
    "save_on_error",
    "unattended",
)
_DURATIONS = "a positive number of seconds, or a time such as 90s, 30m, 1h30m or 1-12:00:00"
SLURM = "slurm"
"""The value of `time_limit` that stands for the end of the SLURM job."""


def _setting(default: Any, meaning: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": meaning})


@dataclasses.dataclass(frozen=True, kw_only=True)
class FSDPSafeConfig:
    """Settings for `FSDPSafeTrainer`, `save_state` and `load_state`. The defaults suit most runs.

    Each is a keyword argument, a flag `--fsdp_safe_<name>` and a variable `FSDP_SAFE_<NAME>`. Its meaning stands beside
    its default below. `save_every` and `time_limit` may be given as text, and are then stored as seconds.

    Raises:
        TypeError: If there is no setting of some name.
        ValueError: If a value is invalid.
    """

    async_save: bool | Literal["auto"] = _setting("auto", "Write checkpoints in the background: auto, true or false.")
    copies: int | Literal["auto"] = _setting("auto", "How many nodes keep each file if they share no disk. auto is 2.")
    fallback: str | os.PathLike[str] = _setting(
        "auto", "When to train with DeepSpeed instead of FSDP: auto, never, a bundled config such as zero2, or a path."
    )
    fallback_gpus: Sequence[str] = _setting(("A40",), "The GPU models on which auto falls back, separated by commas.")
    timeout: float = _setting(1800, "Seconds to wait for another rank before giving up.")
    export_dtype: "torch.dtype | str | None" = _setting(
        None, "The precision that save_model writes: bf16, fp16 or fp32."
    )
    allow_fresh_optimizer: bool = _setting(False, "Resume with a new optimizer if the checkpoint has none that fits.")
    enable_jit_checkpoint: bool = _setting(False, "Save and stop on SIGTERM or SIGUSR1, on transformers 4.57 too.")
    check_layout: bool = _setting(True, "Before step 1, compare the shards with what a forward pass would see.")
    keep_every: int | None = _setting(None, "Never prune the checkpoints whose step is a multiple of this.")
    keep_best: int | None = _setting(None, "Never prune the best so many checkpoints by metric_for_best_model.")
    keep_resumable: int | None = _setting(None, "Keep the optimizer's state in only the newest so many checkpoints.")
    auto_resume: bool = _setting(False, "Go on from the newest checkpoint in output_dir, if there is one.")
    keep_global_batch: bool = _setting(False, "On another number of ranks, rescale accumulation to keep the batch.")
    save_every: float | str | None = _setting(None, "Also save when this much time has passed, such as 30m.")
    time_limit: float | str | None = _setting(
        None, "Save and stop before the process is this old, such as 4h. slurm reads the end of the job."
    )
    save_on_error: bool = _setting(False, "When a step raises on any rank, save the last finished step, then raise.")
    stop_exit_code: int | None = _setting(None, "After an early stop, exit with this status instead of returning.")
    unattended: bool = _setting(False, "Turn on all that a job needs to be preempted and started again.")
    remote: str | os.PathLike[str] | None = _setting(
        None, "Where checkpoints also go, and come back from: an s3://, gs:// or az:// URL, or a folder."
    )
    remote_limit: int | None = _setting(
        None, "How many checkpoints the remote keeps besides milestones and the best. By default, save_total_limit."
    )

    _not_given: dataclasses.InitVar[Mapping[str, Any] | None] = None
    """The values that the caller did not choose. Through this, `dataclasses.replace` keeps them apart too."""

    def __new__(cls, **settings: Any) -> "FSDPSafeConfig":
        defaults = {field.name: field.default for field in dataclasses.fields(cls)}
        copied = settings.pop("_not_given", None) or {}
        for name in settings.keys() - defaults.keys():
            raise TypeError(f"FSDPSafeConfig has no setting {name!r}.{suggestion(name, defaults)}")
        given = {name for name, value in settings.items() if name not in copied or repr(copied[name]) != repr(value)}
        values = defaults | (_implied_by_unattended() if settings.get("unattended") is True else {})
        config = super().__new__(cls)
        vars(config)["_not_given"] = {name: value for name, value in values.items() if name not in given}
        return config

    def __post_init__(self, _: object) -> None:
        vars(self).update(vars(self)["_not_given"])
        if self.async_save != "auto" and not isinstance(self.async_save, bool):
            raise ValueError(f'async_save must be "auto", True or False, not {self.async_save!r}.')
        if self.copies != "auto" and (type(self.copies) is not int or self.copies < 1):
            raise ValueError(f'copies must be "auto" or a whole number from 1 up, not {self.copies!r}.')
        if type(self.timeout) not in (int, float) or not 0 < self.timeout < math.inf:
            raise ValueError(f"timeout must be a positive number of seconds, not {self.timeout!r}.")
        for name in _SWITCHES:
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        for name in ("keep_every", "keep_best", "keep_resumable", "remote_limit"):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or not 0 < value < 1 << 63):
                raise ValueError(f"{name} must be a whole number from 1 up, or None, not {value!r}.")
        code = self.stop_exit_code
        if code is not None and (type(code) is not int or not 0 <= code <= 255):
            raise ValueError(f"stop_exit_code must be a whole number from 0 to 255, or None, not {code!r}.")
        object.__setattr__(self, "save_every", _duration("save_every", self.save_every))
        is_slurm = isinstance(self.time_limit, str) and self.time_limit.strip().lower() == SLURM
        object.__setattr__(self, "time_limit", SLURM if is_slurm else _duration("time_limit", self.time_limit))
        if self.export_dtype is not None:
            _dtype_name(self.export_dtype)  # Raises if it names no supported type.
        gpus = self.fallback_gpus.split(",") if isinstance(self.fallback_gpus, str) else self.fallback_gpus
        object.__setattr__(self, "fallback_gpus", tuple(name.strip() for name in gpus if name.strip()))
        object.__setattr__(self, "fallback", _fallback(self.fallback))
        object.__setattr__(self, "remote", _remote(self.remote))

    def is_given(self, name: str) -> bool:
        """Return whether the user has chosen a setting's value, which is then neither a default nor implied."""
        return name not in vars(self).get("_not_given", ())

    def overridden(self, settings: Mapping[str, Any]) -> "FSDPSafeConfig":
        """Return a copy with some settings changed. These win over `unattended`, even if they equal the defaults."""
        not_given = {name: value for name, value in vars(self).get("_not_given", {}).items() if name not in settings}
        return dataclasses.replace(self, **settings, _not_given=not_given)

    @property
    def copy_count(self) -> int:
        """`copies` as a number. A disk that all ranks share holds one copy whatever this says."""
        return 2 if self.copies == "auto" else self.copies


def _implied_by_unattended() -> dict[str, Any]:
    switches = dict.fromkeys(("auto_resume", "keep_global_batch", "enable_jit_checkpoint", "save_on_error"), True)
    # 75 is EX_TEMPFAIL of sysexits.h: try again later.
    return switches | {"stop_exit_code": 75, "time_limit": SLURM if "SLURM_JOB_ID" in os.environ else None}


def _duration(name: str, value: object) -> float | None:
    seconds = seconds_in(value)
    if value is not None and not seconds:
        also = f', or "{SLURM}"' if name == "time_limit" else ""
        raise ValueError(f"{name} must be {_DURATIONS}{also}, not {value!r}.")
    return seconds


def _remote(value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike) or not os.fspath(value).strip():
        raise ValueError("remote must be a URL, a folder or None.")  # The value is left out, since it may hold a key.
    try:
        return urls.location_of(value)
    except ValueError as error:
        raise ValueError(f"remote is refused: {error}") from None


def parse_dtype(value: "torch.dtype | str | None") -> "torch.dtype | None":
    """Return the floating-point type that `value` names: `torch.bfloat16`, `"bfloat16"`, `"BF16"` and so on."""
    import torch

    return None if value is None else getattr(torch, _dtype_name(value))


def _dtype_name(value: object) -> str:
    text = str(value).strip().lower().removeprefix("torch.")
    for name, spellings in _DTYPE_SPELLINGS.items():
        if text in spellings:
            return name
    raise ValueError(f'export_dtype must be "bf16", "fp16", "fp32" or None, not {value!r}.')


def _fallback(value: object) -> str:
    names = ("auto", "never", *ZERO_CONFIGS)
    text = os.path.expanduser(value) if isinstance(value, str | os.PathLike) else repr(value)
    if text.lower() in names:
        return text.lower()
    if not os.path.isfile(text):
        raise ValueError(
            f"fallback must be one of {', '.join(names)}, or the path of a DeepSpeed config, and there is no file "
            f"{text}.{suggestion(text, names)}"
        )
    return text


ZERO_CONFIGS = ("zero2", "zero3", "zero2_offload", "zero3_offload")
"""The names of the bundled DeepSpeed configs, fastest first."""


def bundled_config(name: str) -> str:
    """Return the path of a DeepSpeed or accelerate config that comes with the package.

    Args:
        name: `zero2`, `zero2_offload`, `zero3`, `zero3_offload`, `fsdp_one_node` or `fsdp_multi_node`.

    Raises:
        ValueError: If there is no config of that name.
    """
    package = Path(__file__).parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"  # In a checkout.
    paths = {path.stem: path for path in sorted(folder.iterdir()) if path.suffix in (".json", ".yaml")}
    stem = name.removesuffix(".json").removesuffix(".yaml")
    if stem not in paths:
        raise ValueError(f"there is no bundled config {name!r}.{suggestion(stem, paths)} There are {', '.join(paths)}.")
    return str(paths[stem])
