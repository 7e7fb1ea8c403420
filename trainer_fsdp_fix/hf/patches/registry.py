"""All declarations, grouped by when they take effect."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

from trainer_fsdp_fix.hf.patches import (
    accelerate_save,
    accelerator,
    child_processes,
    command_line,
    cpu_sharding,
    direct_calls,
    environment,
    hub,
    lm_eval,
    loader_workers,
    lower_layers,
    merge_weights,
    private_attributes,
    restarts,
    signal_handlers,
    trackers,
    trainer_instance,
    training_loop,
    transformers_model,
    trl_rollouts,
)
from trainer_fsdp_fix.hf.patches.declaration import Declaration, declared_in


@dataclass(frozen=True, kw_only=True)
class Group:
    """Declarations that take effect together.

    Attributes:
        title: The group's heading in the docs.
        when: When the group takes effect, as Markdown.
        declarations: What belongs to it.
        checked_at_startup: Whether any trainer may need it. Other groups are checked when they are applied, so that a
            script is never refused over a patch that it does not use.
    """

    title: str
    when: str
    declarations: Sequence[Declaration]
    checked_at_startup: bool = False


def _in(*modules: ModuleType) -> list[Declaration]:
    return [declaration for module in modules for declaration in declared_in(module.__name__)]


GROUPS = [
    Group(
        title="The training loop",
        when="While a safe trainer's `train()` runs. The functions are replaced for the whole process.",
        declarations=_in(training_loop),
        checked_at_startup=True,
    ),
    Group(
        title="Calls that skip `super()`",
        when="While a safe trainer is constructed, and while it trains. Other trainers' calls go on as before.",
        declarations=_in(direct_calls),
        checked_at_startup=True,
    ),
    Group(
        title="One trainer",
        when="When a safe trainer evaluates, saves or resumes. Only its own objects change, not their classes.",
        declarations=_in(trainer_instance),
        checked_at_startup=True,
    ),
    Group(
        title="Preparing a model",
        when="In `train()`, in `sharded_copy`, and in an evaluation before `train()`. Only the objects in use change.",
        declarations=_in(accelerator),
        checked_at_startup=True,
    ),
    Group(
        title="Building and saving a model",
        when="In `load_pretrained`, and in each save of a transformers model.",
        declarations=_in(transformers_model),
        checked_at_startup=True,
    ),
    Group(
        title="The flag",
        when="Set off by `install()` and the `run` command, even with the flag off, and by an `FSDPSafeArguments` "
        "that turns it on.",
        declarations=_in(command_line, child_processes, restarts, merge_weights, accelerate_save),
    ),
    Group(
        title="lm-evaluation-harness",
        when="When the flag is on, there are several ranks, and the script imports the harness.",
        declarations=_in(lm_eval),
    ),
    Group(
        title="TRL's rollouts",
        when="When GRPO, RLOO or another trainer with `steps_per_generation` saves or resumes.",
        declarations=_in(trl_rollouts),
    ),
    Group(
        title="Sharding on the CPU",
        when="Set off by `enable_cpu_sharding()`. A safe trainer calls it when several CPU ranks are to shard, and so "
        "do `doctor` and the sharded harness on a machine without a GPU.",
        declarations=_in(cpu_sharding),
    ),
    Group(
        title="DeepSpeed and the fallback",
        when="When a run uses DeepSpeed, or [falls back](deepspeed.md#the-fallback) to it.",
        declarations=_in(environment),
    ),
    Group(title="Uploads", when="When a safe trainer is made with `push_to_hub`.", declarations=_in(hub)),
    Group(
        title="Trackers",
        when="When a safe trainer saves, and has the callback of a [tracker](trainer.md#trackers).",
        declarations=_in(trackers),
    ),
    Group(
        title="Signals",
        when="With `enable_jit_checkpoint` or a `SaveOnSignalCallback`, and with the settings named.",
        declarations=_in(signal_handlers, loader_workers),
    ),
    Group(
        title="Connections, pickles and backends",
        when="The hooks and the `copyreg` entry come with the first public name that needs torch. The others come "
        "with the operation that they serve.",
        declarations=_in(lower_layers),
    ),
    Group(
        title="Private attributes",
        when="These are read, called or overridden, and not patched.",
        declarations=[
            *private_attributes.TRANSFORMERS,
            *private_attributes.TRACKERS,
            *private_attributes.ACCELERATE,
            *private_attributes.TORCH,
        ],
        checked_at_startup=True,
    ),
]
