"""Restores the options of parameter groups and their schedules, even if the parameters are now grouped otherwise."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trainer_fsdp_fix.backends.optimizer import Group, is_keyed_by_parameter
from trainer_fsdp_fix.checkpoint.optimizer_metadata import NOT_STATE, SavedGroup
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.messages import listing

# The options that are restored even into an optimizer of another class.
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


def describe_groups(groups: Sequence[Group]) -> list[SavedGroup]:
    """Return what a checkpoint keeps of live parameter groups."""
    described = []
    for group in groups:
        options = group.options.items()
        kept = {name: value for name, value in options if name not in NOT_STATE and not is_keyed_by_parameter(value)}
        described.append(SavedGroup(group.names, kept))
    return described


def match_groups(live: Sequence[Sequence[str]], saved: Sequence[SavedGroup]) -> list[int]:
    """For the names of each live group, return the index of the saved group that held most of them."""
    home = {name: index for index, group in enumerate(saved) for name in group.names}
    matches = []
    for index, names in enumerate(live):
        if counts := Counter(home[name] for name in names if name in home):
            matches.append(max(counts, key=counts.__getitem__))
        else:
            matches.append(index if len(live) == len(saved) else 0)
    return matches


def restore_options(
    live: Sequence[Group], saved: Sequence[SavedGroup], matches: Sequence[int], *, same_class: bool
) -> list[str]:
    """Set each live group's options to those of its match. Returns what regrouping has changed for some parameters."""
    home = {name: group for group in saved for name in group.names}
    changes = []
    for group, match in zip(live, matches, strict=True):
        options = {name: value for name, value in saved[match].options.items() if same_class or name in _COMMON}
        if set(group.names) != set(saved[match].names):
            changes += _describe_changes(group, options, home)
        for name, value in options.items():
            current = group.options.get(name)
            if isinstance(value, torch.Tensor) and isinstance(current, torch.Tensor):
                value = value.to(current.device, copy=True)
            group.options[name] = value
    return changes


def _describe_changes(group: Group, options: Mapping[str, Any], home: Mapping[str, SavedGroup]) -> list[str]:
    """Say where `options` differ from what a group's parameters were saved with, or from what the script has set."""
    changes = []
    for option in ("lr", "weight_decay", "betas", "eps"):
        value = options.get(option)
        if moved := [name for name in group.names if name in home and home[name].options.get(option) != value]:
            changes.append(f"{option} becomes {value} for {listing(moved, 3)}")
        elif option != "lr" and group.names and group.options.get(option) != value:
            changes.append(f"{option} stays {value}, as saved, for {listing(group.names, 3)}")
    return changes


def restore_scheduler(scheduler: Any, state: Mapping[str, Any], matches: Sequence[int] | None) -> None:
    """Load a scheduler's state. `matches` is from `match_groups`, or `None` if its optimizer is not known."""
    if _PROGRESS & state.keys() != _PROGRESS & scheduler.state_dict().keys():
        raise CheckpointError(
            "its learning-rate schedule is of another kind than this run's: one is DeepSpeed's own and the other is "
            'torch\'s. Give both runs the same "scheduler" section in their DeepSpeed configs, or none.'
        )
    scheduler.load_state_dict(regrouped(state, matches) if matches else state)


def regrouped(state: Mapping[str, Any], matches: Sequence[int]) -> dict[str, Any]:
    """Return a scheduler's state dict with its per-group lists in the order of the live groups."""
    result = dict(state)
    for name, value in state.items():
        if name in PER_GROUP and isinstance(value, list) and len(value) > max(matches):
            result[name] = [value[match] for match in matches]
        elif name == "_schedulers":
            result[name] = [regrouped(inner, matches) for inner in value]
    return result
