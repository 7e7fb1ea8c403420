"""`install`: makes `--fsdp_safe` work in a script that knows nothing of this package.

Nothing here imports transformers, since a script may set variables that transformers reads on import.
"""

import atexit
import functools
import os
import sys
from types import ModuleType

import wrapt

from trainer_fsdp_fix import flags
from trainer_fsdp_fix.hf.patches import command_line, lm_eval, restarts
from trainer_fsdp_fix.hf.patches.environment import keep_triton_cache_local


def install() -> None:
    """Make `--fsdp_safe` and `--fsdp_safe_<setting>` work in this script.

    With the flag on, every `Trainer` that the script makes afterwards writes safe checkpoints, its own subclasses and
    TRL's too. Without it, the script behaves as before. The flags are taken out of `sys.argv`, so the script's own
    parser need not know them, and `HfArgumentParser` accepts them in argument files too.

    Call it before the arguments are parsed. It imports neither transformers nor torch, and works whether the script
    imports them before or after. A second call does no harm.

    Raises:
        ValueError: A flag or an `FSDP_SAFE_*` variable is misspelt, lacks its value or has an invalid one.
        UnsupportedSetupError: A library lacks something that must be patched. If it has not been imported yet, its
            import raises this instead.
    """
    options, sys.argv[1:] = flags.take_from(sys.argv[1:])
    flags.record_command_line(options)
    if flags.is_on():
        keep_triton_cache_local()
    _register_hooks_once()


@functools.cache
def _register_hooks_once() -> None:
    """Patch each library as soon as it is imported, or now if it has been."""
    wrapt.register_post_import_hook(_patch_trainer, command_line.TRAINER_NEW.module)
    wrapt.register_post_import_hook(lambda _: command_line.patch_transformers_parser(), command_line.PARSER_INIT.module)
    wrapt.register_post_import_hook(lambda _: command_line.patch_trl_parser(), command_line.TRL_PARSER.module)
    wrapt.register_post_import_hook(_patch_harness, lm_eval.INIT.module)
    wrapt.register_post_import_hook(lambda _: restarts.separate_attempts(), restarts.CREATE_STORE.module)
    wrapt.register_post_import_hook(_patch_deepspeed_config, "transformers.integrations.deepspeed")
    atexit.register(_warn_if_unused, os.getpid())


def _patch_trainer(module: ModuleType) -> None:
    command_line.patch_trainer_new(module.Trainer, _safe_class_if_on)


def _safe_class_if_on(trainer_class: type) -> type:
    if not flags.is_on():
        return trainer_class
    from trainer_fsdp_fix.hf.trainer.overrides import layered

    return layered(trainer_class)


def _patch_deepspeed_config(module: ModuleType) -> None:
    from trainer_fsdp_fix.hf.patches.cpu_sharding import connect_deepspeed_with_arguments

    connect_deepspeed_with_arguments(flags.is_on)


def _patch_harness(module: ModuleType) -> None:
    from trainer_fsdp_fix.hf.inference.lm_eval import shard_harness_if_asked

    shard_harness_if_asked()


def _warn_if_unused(installing_pid: int) -> None:
    if os.getpid() != installing_pid or not flags.is_on() or flags.was_honoured():
        return
    asked_for_help = "-h" in sys.argv or "--help" in sys.argv
    crashed = hasattr(sys, "last_value")  # Python sets it for an uncaught exception.
    if not asked_for_help and not crashed:
        print(
            "trainer_fsdp_fix: --fsdp_safe had no effect, because this process made no transformers Trainer. "
            "In a custom loop, call save_state and load_state.",
            file=sys.stderr,
        )
