"""The patches with which `--fsdp_safe` reaches a script that knows nothing of this package.

Nothing here imports transformers, since a script may set variables that transformers reads on import.
"""

import argparse
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

from trainer_fsdp_fix import flags
from trainer_fsdp_fix.hf.patches.declaration import Lifetime, Patch, SideEffect
from trainer_fsdp_fix.storage.folders import HIDDEN_PREFIX

_TENSORBOARD = "runs"

ARGV = SideEffect(
    "`sys.argv`",
    reason="Loses the package's flags, so that the script's own parser need not know them. `run` also sets "
    "`sys.argv[0]` and `sys.path[0]` as Python would for the script.",
    lifetime=Lifetime.PROCESS,
)
IMPORT_HOOKS = SideEffect(
    "Import hooks in `sys.meta_path`",
    reason="Patch torch, transformers, TRL and lm-evaluation-harness when the script imports them.",
    lifetime=Lifetime.PROCESS,
)
EXIT_HOOK = SideEffect(
    "An `atexit` hook",
    reason="Prints a message if the flag was on and nothing made use of it.",
    lifetime=Lifetime.PROCESS,
)
TRAINER_NEW = Patch(
    "transformers.trainer:Trainer.__new__",
    reason="With the flag on, makes the trainer from a subclass that adds safe checkpoints to the script's class.",
    lifetime=Lifetime.PROCESS,
)
PARSER_INIT = Patch(
    "transformers.hf_argparser:HfArgumentParser.__init__",
    reason="Adds the flags, which also puts them into `--help`.",
    lifetime=Lifetime.PROCESS,
)
PARSE_KNOWN_ARGS = Patch(
    "transformers.hf_argparser:HfArgumentParser.parse_known_args",
    reason="Records the flags, and keeps them out of the script's own arguments. With `auto_resume`, sets "
    "`overwrite_output_dir` for a folder that holds only what a killed job has left.",
    lifetime=Lifetime.PROCESS,
)
PARSE_DICT = Patch(
    "transformers.hf_argparser:HfArgumentParser.parse_dict",
    reason="Does the same for the keys of JSON and YAML argument files.",
    lifetime=Lifetime.PROCESS,
)
TRL_PARSER = Patch(
    "trl.scripts._hf_argparser:HfArgumentParser",
    reason="TRL's copy of that class gets the same three patches.",
    lifetime=Lifetime.PROCESS,
)


def patch_trainer_new(trainer_class: type, class_to_make: Callable[[type], type]) -> None:
    """Make each call of `Trainer`, or of a subclass, create an instance of `class_to_make(the called class)`."""

    # `inspect.signature(Trainer)` looks at `__new__` first, and must still show the constructor's arguments.
    @functools.wraps(trainer_class.__init__)  # type: ignore[misc]
    def new(cls: type, *args: Any, **kwargs: Any) -> object:
        next_new = super(trainer_class, cls).__new__  # type: ignore[arg-type]
        if next_new is not object.__new__:  # A mixin with its own `__new__` stands after `Trainer` among the bases.
            return next_new(class_to_make(cls), *args, **kwargs)
        return object.__new__(class_to_make(cls))

    TRAINER_NEW.set(staticmethod(new))


def patch_transformers_parser() -> None:
    """Make `HfArgumentParser` accept the flags. Those that a parser's dataclasses declare are left to them."""
    _patch_parser(PARSER_INIT, PARSE_KNOWN_ARGS, PARSE_DICT)


def patch_trl_parser() -> None:
    """Make TRL's copy of `HfArgumentParser` accept the flags."""
    patches = (PARSER_INIT, PARSE_KNOWN_ARGS, PARSE_DICT)
    _patch_parser(*(dataclasses.replace(patch, target=f"{TRL_PARSER.target}.{patch.name}") for patch in patches))


def _patch_parser(init_patch: Patch, parse_known_args_patch: Patch, parse_dict_patch: Patch) -> None:
    upstream_init = init_patch.get()
    upstream_parse_known_args = parse_known_args_patch.get()
    upstream_parse_dict = parse_dict_patch.get()

    @functools.wraps(upstream_init)
    def init(parser: Any, *args: Any, **kwargs: Any) -> None:
        upstream_init(parser, *args, **kwargs)
        declared = _dataclass_fields(parser)
        group = parser.add_argument_group("trainer_fsdp_fix")
        for flag in flags.FLAGS.values():
            if flag.name not in declared:
                group.add_argument(*flag.spellings, default=argparse.SUPPRESS, metavar="VALUE", **flag.argparse_options)

    @functools.wraps(upstream_parse_known_args)
    def parse_known_args(parser: Any, *args: Any, **kwargs: Any) -> Any:
        namespace, rest = upstream_parse_known_args(parser, *args, **kwargs)
        values, declared = vars(namespace), _dataclass_fields(parser)
        flags.record({name: values.pop(name) for name in flags.FLAGS if name in values and name not in declared})
        # `install` has taken these out of `sys.argv`, so the parser has not seen them.
        values.update({name: value for name, value in flags.from_command_line().items() if name in declared})
        found, rest = flags.take_from(rest)  # This raises for a leftover argument that is a misspelt flag of ours.
        flags.record(found)
        _let_a_restart_in(values, declared)
        return namespace, rest

    @functools.wraps(upstream_parse_dict)
    def parse_dict(parser: Any, args: Mapping[str, Any], *others: Any, **kwargs: Any) -> Any:
        flags.record(args)
        declared = _dataclass_fields(parser)
        theirs = {key: value for key, value in args.items() if key in declared or not flags.is_ours(key)}
        _let_a_restart_in(theirs, declared)
        return upstream_parse_dict(parser, theirs, *others, **kwargs)

    init_patch.set(init)
    parse_known_args_patch.set(parse_known_args)
    parse_dict_patch.set(parse_dict)


def _let_a_restart_in(values: dict[str, Any], declared: set[str]) -> None:
    """With `auto_resume`, set `overwrite_output_dir` if `output_dir` holds only what a killed job has left.

    Many scripts refuse a folder that has files and no checkpoint. Some empty it when `overwrite_output_dir` is set, so
    it must hold nothing else.
    """
    if "overwrite_output_dir" not in declared or not (flags.is_on() and flags.configured().auto_resume):
        return
    folder = values.get("output_dir")
    names = os.listdir(folder) if folder and os.path.isdir(folder) else []
    if names and all(name == _TENSORBOARD or name.startswith(HIDDEN_PREFIX) for name in names):
        values["overwrite_output_dir"] = True


def _dataclass_fields(parser: Any) -> set[str]:
    return {name for dataclass_type in parser.dataclass_types for name in dataclass_type.__dataclass_fields__}
