"""Applies transformers' own rules for turning stored tensors into a model's weights, and back.

`from_pretrained` renames and fuses tensors as it loads them, and `save_pretrained` undoes that. A *stored* name is one
in a file, and a *live* name is one in the model. transformers 4 only renames; 5 also stacks, splits and transposes.
"""

import copy
import functools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from trainer_fsdp_fix.hf import compat

Tensors = dict[str, torch.Tensor]
# Old files hold these buffers, which models now compute.
_OBSOLETE_BUFFERS = (r"rotary_emb\.inv_freq", r"(^|\.)position_ids$")


class Conversion(NamedTuple):
    """How some stored tensors become live ones."""

    sources: list[str]
    """The stored names."""
    target: str
    """The live name, or the first of them if `run` makes several tensors."""
    run: Callable[[Mapping[str, torch.Tensor]], Tensors] | None = None
    """Computes the live tensors from the stored ones. `None` if the only source is just renamed to `target`."""


class Mismatches(NamedTuple):
    """The differences between a model and its files, as `from_pretrained` would judge them."""

    unexpected: list[str]
    """The stored names that it would report."""
    optional: set[str]
    """The missing live names that it would not report."""


def conversions(model: PreTrainedModel | None, stored: Sequence[str], live: Collection[str]) -> list[Conversion]:
    """Return the conversions that `from_pretrained` would apply to the tensors named `stored`.

    A stored name that leads to none in `live` is left out. `model` is `None` for a plain module, which has no rules.
    """
    if model is None:
        return [Conversion([name], name) for name in stored if name in live]
    if compat.IS_V5:
        return _conversions_in_v5(model, stored, live)
    targets = {name: _live_name_in_v4(model, name, live) for name in stored}
    return [Conversion([name], target) for name, target in targets.items() if target is not None]


def without_ignored(model: PreTrainedModel | None, unexpected: list[str], missing: list[str]) -> Mismatches:
    """Drop the unexpected names that `from_pretrained` ignores, and pick out the missing ones that it ignores."""
    if model is None:
        return Mismatches(unexpected, set())
    ignored = compat.ignored_keys(model)
    harmless_patterns = [*_OBSOLETE_BUFFERS, *ignored.unexpected_patterns]
    optional_patterns = [*ignored.missing_patterns, *map(re.escape, ignored.unsaved_names)]
    buffers = {name for name, _ in model.named_buffers()}  # A file may hold one that the model no longer saves.
    return Mismatches(
        unexpected=[name for name in unexpected if name not in buffers and not _matches_any(name, harmless_patterns)],
        optional={name for name in missing if _matches_any(name, optional_patterns)},
    )


def names_left_out(model: PreTrainedModel, ties: list[tuple[str, ...]]) -> set[str]:
    """Return the live names that `save_pretrained` does not write, because `from_pretrained` ties or rebuilds them.

    Each entry of `ties` holds all the names of one shared tensor.
    """
    tied_on_load = _names_tied_on_load(model, [name for names in ties for name in names])
    left_out = set(compat.ignored_keys(model).unsaved_names)
    for names in ties:
        droppable = [name for name in sorted(names) if name in tied_on_load]
        left_out.update(droppable[: len(names) - 1])  # The tensor must keep at least one name.
    return left_out


def to_hub_layout(model: Any, tensors: Tensors) -> Tensors:
    """Return live tensors as `save_pretrained` would store them, undoing the conversions of `from_pretrained`."""
    if compat.IS_V5:
        from transformers.core_model_loading import revert_weight_conversion

        return dict(revert_weight_conversion(model, tensors))
    if not compat.renames_on_save_in_v4(model):
        return tensors
    renamings = compat.renamings_in_v4(model)
    return {_stored_name_in_v4(name, renamings): tensor for name, tensor in tensors.items()}


def _conversions_in_v5(model: PreTrainedModel, stored: Sequence[str], live: Collection[str]) -> list[Conversion]:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    converter_of: dict[str, Any] = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    state_dict: Any = dict.fromkeys(live, True)  # `rename_source_key` only asks which names it has.

    renamed = []
    patterns_by_target: dict[str, dict[str, str]] = {}
    for name in sorted(stored, key=dot_natural_key):  # Experts are stacked in this order: 2 comes before 10.
        target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, state_dict)
        if target not in live:  # The stored name may be a live one already, which a rule has renamed by mistake.
            target, pattern = rename_source_key(name, [], [], model.base_model_prefix, state_dict)
        if target not in live:
            continue
        if pattern is None:
            renamed.append(Conversion([name], target))
        else:
            patterns_by_target.setdefault(target, {})[name] = pattern

    computed = []
    for target, patterns in patterns_by_target.items():
        converter = converter_of[next(iter(patterns.values()))]
        run = functools.partial(_run_converter, converter, model, target, patterns)
        computed.append(Conversion(list(patterns), target, run))
    return renamed + computed


def _run_converter(
    converter: Any, model: Any, target: str, patterns: Mapping[str, str], stored: Mapping[str, torch.Tensor]
) -> Tensors:
    """Run a `WeightConverter`. `patterns` gives, for each stored name, the converter's pattern that matched it."""
    converter = copy.deepcopy(converter)  # It collects its inputs, and every layer shares it.
    for name, pattern in patterns.items():
        converter.add_tensor(target, name, pattern, stored[name])
    results = converter.convert(target, model=model, config=model.config)
    return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


def _live_name_in_v4(model: PreTrainedModel, stored_name: str, live: Collection[str]) -> str | None:
    """Return the live name for a stored one, trying each renaming with and without the base model's prefix."""
    modern_name = compat.without_legacy_spelling_in_v4(model, stored_name)
    candidates = [stored_name, modern_name]
    for pattern, replacement in compat.renamings_in_v4(model).items():
        candidates.append(re.sub(pattern, replacement, modern_name))
    prefix = f"{model.base_model_prefix}."
    for candidate in candidates:
        for name in (candidate, prefix + candidate, candidate.removeprefix(prefix)):
            if name in live:
                return name
    return None


def _stored_name_in_v4(live_name: str, renamings: Mapping[str, str]) -> str:
    """Apply the first of `renamings` that matches, backwards."""
    for stored_pattern, live_part in renamings.items():
        if re.search(live_part, live_name):
            stored_part = re.sub(r"\(.*\)", "", stored_pattern.lstrip("^"))  # Without its anchor and look-arounds.
            return re.sub(live_part, stored_part, live_name)
    return live_name


def _names_tied_on_load(model: PreTrainedModel, names: Iterable[str]) -> set[str]:
    """Return those of `names` that `from_pretrained` ties to another weight."""
    if compat.IS_V5:
        return set(names).intersection(getattr(model, "all_tied_weights_keys", None) or ())
    if not getattr(model.config.get_text_config(decoder=True), "tie_word_embeddings", True):
        return set()
    patterns = compat.tied_weight_patterns_in_v4(model)
    return {name for name in names if _matches_any(name, patterns)}


def _matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)
