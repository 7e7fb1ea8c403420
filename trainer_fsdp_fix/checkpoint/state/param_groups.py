"""Carries the options of parameter groups, and schedulers' lists of them, over to groups that are cut differently."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trainer_fsdp_fix.backends.optimizer import Group, is_keyed_by_parameter
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.messages import listing

# These choose an implementation, or list parameters. They belong to the machine and the layout, not to the run.
NOT_STATE = {"params", "param_names", "fused", "foreach", "capturable", "differentiable"}
# What optimizers of different classes have in common.
_COMMON = {"lr", "initial_lr", "betas", "eps", "weight_decay", "max_lr", "min_lr", "base_momentum", "max_momentum"}
# The entries of torch's and transformers' schedulers that have one value for each group.
PER_GROUP = {
    "base_lrs",
    "_last_lr",
    "lr_lambdas",
    "min_lrs",
    "max_lrs",
    "base_momentums",
    "max_momentums",
    "_init_lrs",
}

# Where torch's schedulers and DeepSpeed's keep their position.
_PROGRESS = {"last_epoch", "last_batch_iteration"}

SavedGroup = dict[str, Any]
"""`names` and `options`."""


def describe_groups(groups: Sequence[Group]) -> list[SavedGroup]:
    return [
        {
            "names": group.names,
            "options": {
                name: value
                for name, value in group.options.items()
                if name not in NOT_STATE and not is_keyed_by_parameter(value)
            },
        }
        for group in groups
    ]


def match_groups(live: Sequence[Sequence[str]], saved: Sequence[SavedGroup]) -> list[int]:
    """For the names of each live group, the saved one that held most of its parameters."""
    home = {name: index for index, group in enumerate(saved) for name in group["names"]}
    matches = []
    for index, names in enumerate(live):
        votes = Counter(home[name] for name in names if name in home)
        matches.append(votes.most_common(1)[0][0] if votes else index if len(live) == len(saved) else 0)
    return matches


def restore_options(
    live: Sequence[Group], saved: Sequence[SavedGroup], matches: Sequence[int], *, same_class: bool
) -> str:
    """Set each group's options as saved. Returns what the regrouping has changed for some parameters, or nothing."""
    home = {name: group for group in saved for name in group["names"]}
    changes = []
    for group, match in zip(live, matches, strict=True):
        options = {name: value for name, value in saved[match]["options"].items() if same_class or name in _COMMON}
        if set(group.names) != set(saved[match]["names"]):
            for option in ("lr", "weight_decay", "betas", "eps"):
                moved = [
                    name
                    for name in group.names
                    if name in home and home[name]["options"].get(option) != options.get(option)
                ]
                if moved:
                    changes.append(f"{option} becomes {options.get(option)} for {listing(moved, 3)}")
                elif option != "lr" and group.names and group.options.get(option) != options.get(option):
                    changes.append(f"{option} stays {options.get(option)}, as saved, for {listing(group.names, 3)}")
        for name, value in options.items():
            current = group.options.get(name)
            both_tensors = isinstance(value, torch.Tensor) and isinstance(current, torch.Tensor)
            group.options[name] = value.to(current.device, copy=True) if both_tensors else value  # type: ignore[union-attr]
    return listing(changes, 4, "; ")


def restore_scheduler(scheduler: Any, state: Mapping[str, Any], matches: Sequence[int] | None) -> None:
    """`matches` is `None` if it is not known which optimizer the scheduler steers."""
    if _PROGRESS & state.keys() != _PROGRESS & scheduler.state_dict().keys():
        raise CheckpointError(
            "its learning-rate schedule is of another kind than this run's: one is DeepSpeed's own and the other is "
            'torch\'s. Give both runs the same "scheduler" section in their DeepSpeed configs, or none.'
        )
    scheduler.load_state_dict(regrouped(state, matches) if matches else state)


def regrouped(state: Mapping[str, Any], matches: Sequence[int]) -> dict[str, Any]:
    """A scheduler's state dict, for the live groups."""
    result = dict(state)
    for name, value in state.items():
        if name in PER_GROUP and isinstance(value, list) and len(value) > max(matches):
            result[name] = [value[match] for match in matches]
        elif name == "_schedulers":
            result[name] = [regrouped(inner, matches) for inner in value]
    return result
