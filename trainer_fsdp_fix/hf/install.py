"""`--fsdp_safe`: makes the trainers of a script that knows nothing of this package safe.

Nothing here imports transformers, since a script may set variables that it reads on import.
"""

import argparse
import atexit
import functools
import os
import sys
from collections.abc import Mapping
from typing import Any

import wrapt

from trainer_fsdp_fix import flags
from trainer_fsdp_fix.flags import _request
from trainer_fsdp_fix.hf.patches.environment import keep_triton_cache_local


def install() -> None:
    """Make `--fsdp_safe` and `--fsdp_safe_<setting>` work in this script. Without them, it behaves as before.

    The flags are taken out of `sys.argv`, so the script's own parser need not know them.
    """
    found, sys.argv[1:] = flags.take_from(sys.argv[1:])
    _request.command_line.update(found)
    if flags.is_on():
        keep_triton_cache_local()
    if not _request.installed:
        _request.installed = True
        wrapt.register_post_import_hook(_patch_trainer, "transformers.trainer")
        for parser in ("transformers.hf_argparser", "trl.scripts._hf_argparser"):  # TRL has a copy of its own.
            wrapt.register_post_import_hook(_patch_parser, parser)
        wrapt.register_post_import_hook(_patch_harness, "lm_eval.models.huggingface")
        atexit.register(_warn_if_unused, os.getpid())


def _patch_trainer(module: Any) -> None:
    def new(cls: type, *args: Any, **kwargs: Any) -> object:
        if not flags.is_on():
            return object.__new__(cls)
        from trainer_fsdp_fix.hf.trainer.overrides import layered

        return object.__new__(layered(cls))

    def new_for_any_class(cls: type, *args: Any, **kwargs: Any) -> object:
        later = super(module.Trainer, cls).__new__  # A mixin may stand after Trainer among the bases.
        return new(cls) if later is object.__new__ else later(cls, *args, **kwargs)

    # `inspect.signature(Trainer)` looks at `__new__` first.
    module.Trainer.__new__ = staticmethod(functools.wraps(module.Trainer.__init__)(new_for_any_class))


def _patch_harness(module: Any) -> None:
    from trainer_fsdp_fix.hf.inference import lm_eval

    lm_eval.patch(module)


def _patch_parser(module: Any) -> None:
    parser_class = module.HfArgumentParser
    upstream_init, upstream_parse, upstream_parse_dict = (
        parser_class.__init__,
        parser_class.parse_known_args,
        parser_class.parse_dict,
    )

    def declared(parser: Any) -> set[str]:
        return {name for kind in parser.dataclass_types for name in kind.__dataclass_fields__}

    @functools.wraps(upstream_init)
    def init(parser: Any, *args: Any, **kwargs: Any) -> None:
        upstream_init(parser, *args, **kwargs)
        group = parser.add_argument_group("trainer_fsdp_fix")
        for name in (name for name in flags.HELP if name not in declared(parser)):
            value: Any = {"nargs": "?", "const": True} if name in flags.SWITCHES else {}
            spellings = (f"--{name}", f"--{name.replace('_', '-')}")
            group.add_argument(*spellings, default=argparse.SUPPRESS, metavar="VALUE", help=flags.HELP[name], **value)

    @functools.wraps(upstream_parse)
    def parse_known_args(parser: Any, *args: Any, **kwargs: Any) -> Any:
        namespace, rest = upstream_parse(parser, *args, **kwargs)
        flags.record(
            {name: vars(namespace).pop(name) for name in flags.HELP.keys() & vars(namespace).keys() - declared(parser)}
        )
        for name in flags.HELP.keys() & declared(parser) & _request.command_line.keys():
            setattr(namespace, name, _request.command_line[name])
        found, rest = flags.take_from(rest)
        flags.record(found)
        return namespace, rest

    @functools.wraps(upstream_parse_dict)
    def parse_dict(parser: Any, args: Mapping[str, Any], *others: Any, **kwargs: Any) -> Any:
        flags.record(args)
        theirs = {key: value for key, value in args.items() if key in declared(parser) or not flags.is_ours(key)}
        return upstream_parse_dict(parser, theirs, *others, **kwargs)

    parser_class.__init__, parser_class.parse_known_args, parser_class.parse_dict = init, parse_known_args, parse_dict


def _warn_if_unused(process: int) -> None:
    asked_for_help, crashed = {"-h", "--help"}.intersection(sys.argv), hasattr(sys, "last_value")
    if os.getpid() == process and flags.is_on() and not (_request.honoured or asked_for_help or crashed):
        print(
            "trainer_fsdp_fix: --fsdp_safe had no effect, because this process made no transformers Trainer. "
            "In a custom loop, call save_state and load_state.",
            file=sys.stderr,
        )
