"""`install`: makes `--fsdp_safe` work in a script that knows nothing of this package.

Nothing here imports transformers, since a script may set variables that transformers reads on import.
"""

import atexit
import functools
import os
import sys
from pathlib import Path
from types import ModuleType

import wrapt

from trainer_fsdp_fix import flags
from trainer_fsdp_fix.hf.patches import accelerate_save, child_processes, command_line, lm_eval, merge_weights, restarts
from trainer_fsdp_fix.hf.patches.declaration import Patch
from trainer_fsdp_fix.hf.patches.environment import keep_triton_cache_local
from trainer_fsdp_fix.messages import warn_once


def install() -> None:
    """Make `--fsdp_safe` and `--fsdp_safe_<setting>` work in this script.

    With the flag on, every `Trainer` that the script makes afterwards writes safe checkpoints, its own subclasses and
    TRL's too. Without it, the script behaves as before. The flags are taken out of `sys.argv`, so the script's own
    parser need not know them, and `HfArgumentParser` accepts them in argument files too. The flag also reaches
    the Python processes that the script starts.

    Call it before the arguments are parsed. It imports neither transformers nor torch, and works whether the script
    imports them before or after. A second call does no harm.

    Raises:
        ValueError: A flag or an `FSDP_SAFE_*` variable is misspelt, lacks its value or has an invalid one.
        UnsupportedSetupError: A library lacks something that must be patched. If it has not been imported yet, its
            import raises this instead.
    """
    child_processes.inherit()
    options, sys.argv[1:] = flags.take_from(sys.argv[1:])
    flags.record_command_line(options)
    if flags.is_on():
        keep_triton_cache_local()
    if flags.is_on() or flags.request().report:
        child_processes.pass_on()
    _register_hooks_once()


def install_for_run() -> None:
    """Install for the `run` command. Child processes are prepared even with the flag off, which they may turn on."""
    flags.record(flags.from_yaml_files(sys.argv[1:]))
    install()
    child_processes.pass_on()


@functools.cache
def _register_hooks_once() -> None:
    """Patch each library as soon as it is imported, or now if it has been."""
    wrapt.register_post_import_hook(_patch_trainer, command_line.TRAINER_NEW.module)
    wrapt.register_post_import_hook(lambda _: command_line.patch_transformers_parser(), command_line.PARSER_INIT.module)
    wrapt.register_post_import_hook(lambda _: command_line.patch_trl_parser(), command_line.TRL_PARSER.module)
    wrapt.register_post_import_hook(_patch_harness, lm_eval.INIT.module)
    wrapt.register_post_import_hook(lambda _: restarts.separate_attempts(), restarts.CREATE_STORE.module)
    wrapt.register_post_import_hook(_patch_deepspeed_config, "transformers.integrations.deepspeed")
    wrapt.register_post_import_hook(lambda _: accelerate_save.refuse_urls(), accelerate_save.SAVE_STATE.module)
    for patch in (merge_weights.ACCELERATE_MERGE, merge_weights.AXOLOTL_MERGE):
        wrapt.register_post_import_hook(functools.partial(_patch_merge, patch), patch.module)
    atexit.register(_warn_if_unused, os.getpid())


def _patch_trainer(module: ModuleType) -> None:
    command_line.patch_trainer_new(module.Trainer, _safe_class_if_on)


def _safe_class_if_on(trainer_class: type) -> type:
    if not flags.is_on():
        _warn_if_forgotten(trainer_class)
        return trainer_class
    from trainer_fsdp_fix.hf.trainer.overrides import layered

    return layered(trainer_class)


def _patch_deepspeed_config(module: ModuleType) -> None:
    from trainer_fsdp_fix.hf.patches.cpu_sharding import connect_deepspeed_with_arguments

    connect_deepspeed_with_arguments(flags.is_on)


def _patch_merge(patch: Patch, module: ModuleType) -> None:
    merge_weights.copy_instead_of_merging(patch, _copy_weights)


def _copy_weights(checkpoint: Path, output: Path, safe_serialization: bool) -> None:
    from trainer_fsdp_fix.hf.weights.copied_model import copy_weights

    copy_weights(checkpoint, output, safe_serialization)


def _patch_harness(module: ModuleType) -> None:
    from trainer_fsdp_fix.hf.inference.lm_eval import shard_harness_if_asked

    shard_harness_if_asked()


def _warn_if_forgotten(trainer_class: type) -> None:
    """Say that `run` alone has not turned the flag on, unless the user has turned it off or makes safe trainers."""
    is_deliberate = flags.MAIN_FLAG in flags.requested() or hasattr(trainer_class, "register_state")
    if flags.request().report and not is_deliberate and os.environ.get("RANK", "0") == "0":
        warn_once(
            "flag off",
            f"--fsdp_safe was not given, so this {trainer_class.__name__} writes stock checkpoints. Add it to the "
            "command line, or add `--fsdp_safe false` to silence this.",
        )


def _warn_if_unused(installing_pid: int) -> None:
    if "trainer_fsdp_fix.hf.accelerate.state" in sys.modules:  # A custom loop has imported `save_state`.
        flags.note_honoured()
    report = flags.request().report
    if os.getpid() != (report.pid if report else installing_pid) or flags.was_honoured() or not flags.is_on():
        return
    asked_for_help = "-h" in sys.argv or "--help" in sys.argv
    crashed = hasattr(sys, "last_value")  # Python sets it for an uncaught exception.
    if not asked_for_help and not crashed:
        print(
            "trainer_fsdp_fix: --fsdp_safe had no effect on this machine, because no process that it reached made a "
            "transformers Trainer. It does not reach one that runs in a container or on another cluster, or with "
            "another PYTHONPATH. In a custom loop, call save_state and load_state.",
            file=sys.stderr,
        )
