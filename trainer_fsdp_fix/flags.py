"""Settings as text: `--fsdp_safe_<name>` flags, keys in argument files and `FSDP_SAFE_<NAME>` variables.

`FLAGS` is generated from the fields of `FSDPSafeConfig`, and every way to give a setting is generated from `FLAGS`. All
values end up in `read`, which converts and checks them.
"""

import contextlib
import dataclasses
import json
import os
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import click

from trainer_fsdp_fix.config import FSDPSafeConfig
from trainer_fsdp_fix.messages import suggestion

MAIN_FLAG = "fsdp_safe"
_PREFIX = f"{MAIN_FLAG}_"

Options = dict[str, Any]
"""Checked values by the flag's name, such as `{"fsdp_safe_timeout": 60}`."""


@dataclass(frozen=True)
class Flag:
    """One command-line flag.

    Attributes:
        name: Its name with underscores and without leading dashes, such as `fsdp_safe_timeout`.
        annotation: The type of its setting.
        help: Its text in `--help`.
    """

    name: str
    annotation: Any
    help: str

    @property
    def spellings(self) -> tuple[str, str]:
        return f"--{self.name}", f"--{self.name.replace('_', '-')}"

    @property
    def is_switch(self) -> bool:
        """Whether it may stand without a value, which then means true."""
        return self._accepts(bool)

    @property
    def is_number(self) -> bool:
        return self._accepts(int) or self._accepts(float)

    @property
    def is_optional(self) -> bool:
        """Whether `none` turns its setting off."""
        return self._accepts(type(None))

    @property
    def argparse_type(self) -> type:
        """The type to parse its value as. A setting that takes several kinds of value stays text until `read`."""
        return self.annotation if self.annotation in (bool, int, float) else str

    @property
    def argparse_options(self) -> dict[str, Any]:
        """Its keyword arguments for `add_argument`, which are also its field's metadata for `HfArgumentParser`."""
        if self.is_switch:
            return {"help": self.help, "nargs": "?", "const": True}
        return {"help": self.help}

    def _accepts(self, kind: type) -> bool:
        return self.annotation is kind or kind in typing.get_args(self.annotation)


def _generate_flags() -> dict[str, Flag]:
    generated = [Flag(MAIN_FLAG, bool, "Give the script's Trainer checkpoints that are whole, exact and portable.")]
    for setting in dataclasses.fields(FSDPSafeConfig):
        generated.append(Flag(_PREFIX + setting.name, setting.type, setting.metadata["help"]))
    return {flag.name: flag for flag in generated}


FLAGS = _generate_flags()


def is_ours(key: object) -> bool:
    """Return whether a key is the main flag or begins like a setting. `fsdp_safetensors` is the script's own."""
    name = str(key).replace("-", "_")
    return name == MAIN_FLAG or name.startswith(_PREFIX)


def read(given: Mapping[str, Any]) -> Options:
    """Return our options among `given`, converted from text. One that is `None` or empty counts as not given.

    Raises:
        ValueError: A key begins like ours and is no flag, or a value is invalid.
    """
    options = {}
    for key, value in given.items():
        if not is_ours(key):
            continue
        name = str(key).replace("-", "_")
        if name not in FLAGS:
            raise ValueError(f"there is no option {key}.{suggestion(name, FLAGS)}")
        if value not in (None, ""):
            options[name] = _converted(FLAGS[name], value)
    if not isinstance(options.get(MAIN_FLAG, False), bool):
        raise ValueError(f"{MAIN_FLAG} must be true or false, not {options[MAIN_FLAG]!r}.")
    apply(options, FSDPSafeConfig())  # The config checks the values.
    return options


def from_environment(variables: Mapping[str, str]) -> Options:
    """Return the options that `FSDP_SAFE` and the `FSDP_SAFE_*` variables give."""
    return read({name.lower(): value for name, value in variables.items() if name.startswith(MAIN_FLAG.upper())})


def take_from(argv: Sequence[str]) -> tuple[Options, list[str]]:
    """Split a command line into our options and the words that are left for the script.

    argparse cannot do this: it would take `config.yaml` in `--fsdp_safe config.yaml` for the flag's value.
    """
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
        elif name not in FLAGS or FLAGS[name].is_switch:  # `read` reports an unknown name.
            found[name] = words.pop(0) if words and _is_switch_value(words[0]) else True
        elif words and not words[0].startswith("--"):
            found[name] = words.pop(0)
        else:
            raise ValueError(f"{word} needs a value. {FLAGS[name].help}")
    return read(found), rest


def from_yaml_files(argv: Sequence[str]) -> Options:
    """Return the options in the YAML files that a command line names, for tools that read those in their own way."""
    options: Options = {}
    for word in argv:
        path = Path(word.partition("=")[2] if word.startswith("--") else word)
        if path.suffix in (".yaml", ".yml") and os.path.isfile(path):
            import yaml

            with contextlib.suppress(OSError, yaml.YAMLError):  # The tool will say what is wrong with its file.
                if isinstance(keys := yaml.safe_load(path.read_bytes()), dict):
                    options |= read(keys)
    return options


def apply(options: Options, config: FSDPSafeConfig) -> FSDPSafeConfig:
    """Return `config` with the settings among `options` replaced."""
    settings = {name.removeprefix(_PREFIX): value for name, value in options.items() if name != MAIN_FLAG}
    return config.overridden(settings)


def _converted(flag: Flag, value: Any) -> Any:
    """Return what a value means for a flag. One that means nothing is returned as it is, for the config to refuse."""
    text = str(value).strip().lower()
    setting = flag.name.removeprefix(_PREFIX)
    if setting == "fallback":  # YAML reads `no` and `off` as false.
        return "never" if _as_bool(text) is False or text == "none" else value
    if text == "auto":
        return "auto"
    if flag.is_switch:
        truth = _as_bool(text)
        return value if truth is None else truth
    if text in ("none", "null"):
        return None if flag.is_optional else {"export_dtype": None, "fallback_gpus": ()}.get(setting, value)
    if flag.is_number:
        try:
            return json.loads(text)
        except ValueError:
            return value
    return value


def _is_switch_value(word: str) -> bool:
    return word.lower() == "auto" or _as_bool(word) is not None


def _as_bool(text: str) -> bool | None:
    """Return what `true`, `no`, `on`, `0` and the like mean, or `None` for any other text."""
    if not text.strip():  # Newer releases of click read it as false.
        return None
    try:
        return bool(click.BOOL(text))
    except click.BadParameter:
        return None


class Report(NamedTuple):
    """How the process that was given the flag learns whether any of its descendants has acted on it."""

    pid: int
    """The id of that process. At its exit it tells the user if none has."""
    receipt: str
    """The path of an empty file, which a descendant creates when it acts on the flag."""


@dataclass
class Request:
    """The options that this process was given, and whether anything has acted on the flag."""

    command_line: Options = field(default_factory=dict)
    parsed: Options = field(default_factory=dict)
    honoured: bool = False
    report: Report | None = None
    """Set once the request has been passed on or inherited."""


_request = Request()


def request() -> Request:
    """Return the request of this process."""
    return _request


def record(given: Mapping[str, Any]) -> None:
    """Remember the options that a parser or an argument file has given."""
    _request.parsed.update(read(given))


def record_command_line(options: Options) -> None:
    """Remember the options that were taken out of `sys.argv`."""
    _request.command_line.update(options)


def from_command_line() -> Options:
    """Return the options that were taken out of `sys.argv`."""
    return dict(_request.command_line)


def requested() -> Options:
    """Return all options given so far. The command line wins over argument files, and those over the environment."""
    return from_environment(os.environ) | _request.parsed | _request.command_line


def configured(given: FSDPSafeConfig | None = None) -> FSDPSafeConfig:
    """Return `given`, or the default settings, overridden by flags, argument files and `FSDP_SAFE_*` variables."""
    return apply(requested(), given or FSDPSafeConfig())


def is_on() -> bool:
    """Return whether the main flag is on. If it is not given, a setting turns it on, unless that is only a variable."""
    options = requested()
    if MAIN_FLAG in options:
        return bool(options[MAIN_FLAG])
    return bool(_request.parsed or _request.command_line)


def note_honoured() -> None:
    """Remember that something has acted on the flag."""
    _request.honoured = True
    if _request.report and _request.report.pid != os.getpid():
        with contextlib.suppress(OSError):
            Path(_request.report.receipt).touch()


def was_honoured() -> bool:
    """Return whether anything has acted on the flag, in this process or in one below it on this machine.

    It takes the receipt away, so only the process that reports may call it.
    """
    if _request.report:
        with contextlib.suppress(OSError):
            os.remove(_request.report.receipt)
            _request.honoured = True
    return _request.honoured
