"""Settings as text: `--fsdp_safe_<name>` flags, keys in argument files and `FSDP_SAFE_<NAME>` variables."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainer_fsdp_fix.config import FSDPSafeConfig
from trainer_fsdp_fix.messages import suggestion

FLAG = "fsdp_safe"
HELP = {FLAG: "Give the script's Trainer checkpoints that are whole, exact and portable."} | {
    f"{FLAG}_{field.name}": field.metadata["help"] for field in dataclasses.fields(FSDPSafeConfig)
}
SWITCHES = {FLAG} | {
    f"{FLAG}_{name}" for name in ("allow_fresh_optimizer", "enable_jit_checkpoint", "async_save", "check_layout")
}
"""These may stand without a value."""

_TRUTH = dict.fromkeys(("true", "yes", "on", "1", "t", "y"), True) | dict.fromkeys(
    ("false", "no", "off", "0", "f", "n"), False
)

Options = dict[str, Any]
"""Checked values, by the flag's name without dashes in front."""


def is_ours(key: object) -> bool:
    """Whether it is the flag or begins like a setting. `fsdp_safetensors` is the script's own."""
    name = str(key).replace("-", "_")
    return name == FLAG or name.startswith(f"{FLAG}_")


def read(given: Mapping[str, Any]) -> Options:
    """The options among `given`. One that is `None` or empty counts as not given."""
    options = {}
    for key, value in given.items():
        name = str(key).replace("-", "_")
        if is_ours(name) and name not in HELP:
            raise ValueError(f"there is no option {key}.{suggestion(name, HELP)}")
        if is_ours(name) and value not in (None, ""):
            options[name] = _typed(name, value)
    if not isinstance(options.get(FLAG, False), bool):
        raise ValueError(f"{FLAG} must be true or false, not {options[FLAG]!r}.")
    apply(options, FSDPSafeConfig())
    return options


def from_environment(variables: Mapping[str, str]) -> Options:
    return read({name.lower(): value for name, value in variables.items() if name.startswith(FLAG.upper())})


def take_from(argv: Sequence[str]) -> tuple[Options, list[str]]:
    """Our options in a command line, and the rest of it."""
    found: dict[str, Any] = {}
    rest, words = [], list(argv)
    while words:
        word = words.pop(0)
        name, equals, value = word.removeprefix("--").partition("=")
        name = name.replace("-", "_")
        if not (word.startswith("--") and is_ours(name)):
            rest.append(word)
        elif equals:
            found[name] = value
        elif name in SWITCHES or name not in HELP:
            found[name] = words.pop(0) if words and words[0].lower() in (*_TRUTH, "auto") else True
        elif words and not words[0].startswith("--"):
            found[name] = words.pop(0)
        else:
            raise ValueError(f"{word} needs a value. {HELP[name]}")
    return read(found), rest


def apply(options: Options, config: FSDPSafeConfig) -> FSDPSafeConfig:
    settings = {name.removeprefix(f"{FLAG}_"): value for name, value in options.items() if name != FLAG}
    return dataclasses.replace(config, **settings)


def _typed(name: str, value: Any) -> Any:
    text, setting = str(value).strip().lower(), name.removeprefix(f"{FLAG}_")
    if setting == "fallback":
        return "never" if _TRUTH.get(text) is False or text == "none" else value  # YAML reads `no` and `off` as false.
    if text == "auto":
        return "auto"
    if name in SWITCHES:
        return _TRUTH.get(text, value)
    if text in ("none", "null"):
        return {"export_dtype": None, "fallback_gpus": ()}.get(setting, value)
    if setting in ("copies", "timeout"):
        try:
            return json.loads(text)
        except ValueError:
            return value
    return value


@dataclass
class _Request:
    """What the user has asked for, and whether anything has come of it."""

    command_line: Options = field(default_factory=dict)
    parsed: Options = field(default_factory=dict)
    installed: bool = False
    honoured: bool = False


_request = _Request()


def record(given: Mapping[str, Any]) -> None:
    """Note the options that a parser or a file has given."""
    _request.parsed.update(read(given))


def requested() -> Options:
    """The command line wins over argument files, and those over the environment."""
    return from_environment(os.environ) | _request.parsed | _request.command_line


def configured(given: FSDPSafeConfig | None = None) -> FSDPSafeConfig:
    """Return `given`, or the default settings, overridden by flags, argument files and `FSDP_SAFE_*` variables."""
    return apply(requested(), given or FSDPSafeConfig())


def is_on() -> bool:
    """Any setting that is not just a variable turns the flag on too."""
    return bool(requested().get(FLAG, _request.parsed or _request.command_line))


def note_honoured() -> None:
    _request.honoured = True
