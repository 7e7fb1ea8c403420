"""`from_pretrained`'s own rules for names and conversions. With `compat`, the home of transformers' private parts."""

import copy
import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import transformers
from transformers import PreTrainedModel

from trainer_fsdp_fix.hf.compat import IS_V5

Tensors = dict[str, torch.Tensor]
# Old files hold these buffers, which models now compute.
_OBSOLETE = (r"rotary_emb\.inv_freq", r"(^|\.)position_ids$")


class Conversion(NamedTuple):
    """Stored tensors that become live ones. Without `run`, the one source just takes the name `target`."""

    sources: list[str]
    target: str
    run: Callable[[Mapping[str, torch.Tensor]], Tensors] | None = None


def conversions(model: PreTrainedModel | None, stored: Sequence[str], live: Collection[str]) -> list[Conversion]:
    """Stored names that lead to no live one are left out. A plain module, given as `None`, has no rules."""
    if model is None:
        return [Conversion([name], name) for name in stored if name in live]
    if not IS_V5:
        renamed = {name: _renamed_in_v4(model, name, live) for name in stored}
        return [Conversion([name], target) for name, target in renamed.items() if target in live]
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    rules = get_model_conversion_mapping(model)
    renamings, converters = (
        [rule for rule in rules if isinstance(rule, kind)] for kind in (WeightRenaming, WeightConverter)
    )
    by_pattern: dict[str, Any] = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    known, plain, groups = dict.fromkeys(live, True), [], {}  # type: ignore[var-annotated]
    for name in sorted(stored, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, known)  # type: ignore[arg-type]
        if target not in live:
            target, pattern = rename_source_key(name, [], [], model.base_model_prefix, known)
        if target in live and pattern is None:
            plain.append(Conversion([name], target))
        elif target in live:
            groups.setdefault(target, {})[name] = pattern

    def run(target: str, tensors: Mapping[str, torch.Tensor]) -> Tensors:
        rule = copy.deepcopy(by_pattern[next(iter(groups[target].values()))])
        for name, pattern in groups[target].items():
            rule.add_tensor(target, name, pattern, tensors[name])
        results = rule.convert(target, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}

    return plain + [Conversion(list(names), target, functools.partial(run, target)) for target, names in groups.items()]


def without_ignored(
    model: PreTrainedModel | None, unexpected: list[str], missing: list[str]
) -> tuple[list[str], set[str]]:
    """The unexpected names that `from_pretrained` would report, and the missing ones that it would not."""
    if model is None:
        return unexpected, set()
    harmless = (*_OBSOLETE, *(model._keys_to_ignore_on_load_unexpected or ()))
    unsaved = {name for name, _ in model.named_buffers()}
    optional = (*(model._keys_to_ignore_on_load_missing or ()), *map(re.escape, model._keys_to_ignore_on_save or ()))
    return (
        [
            name
            for name in unexpected
            if name not in unsaved and not any(re.search(pattern, name) for pattern in harmless)
        ],
        {name for name in missing if any(re.search(pattern, name) for pattern in optional)},
    )


def initialise(parent: PreTrainedModel, module: torch.nn.Module) -> None:
    """Give one module's own tensors the values that a new model would have."""
    parent._init_weights(module)


def names_left_out(model: PreTrainedModel, ties: list[tuple[str, ...]]) -> set[str]:
    """What `save_pretrained` does not write, because `from_pretrained` ties or rebuilds it."""
    if IS_V5:
        tied = set(getattr(model, "all_tied_weights_keys", None) or ())
    else:
        patterns = transformers.modeling_utils._get_tied_weight_keys(model)
        retied = getattr(model.config.get_text_config(decoder=True), "tie_word_embeddings", True)
        tied = {name for names in ties for name in names if retied and any(re.search(p, name) for p in patterns)}
    left_out = set(model._keys_to_ignore_on_save or ())
    for names in ties:
        left_out.update([name for name in sorted(names) if name in tied][: len(names) - 1])
    return left_out


def to_hub_layout(model: Any, tensors: Tensors) -> Tensors:
    """Undo the renaming and fusing that `from_pretrained` does."""
    if IS_V5:
        from transformers.core_model_loading import revert_weight_conversion

        return dict(revert_weight_conversion(model, tensors))
    families = transformers.modeling_utils.VLMS  # type: ignore[attr-defined]
    if not any(family in kind.__name__.lower() for kind in type(model).__mro__[:-1] for family in families):
        return tensors
    renamings = [
        (live, re.sub(r"\(.*\)", "", hub.lstrip("^"))) for hub, live in model._checkpoint_conversion_mapping.items()
    ]

    def rename(name: str) -> str:
        return next((re.sub(live, hub, name) for live, hub in renamings if re.search(live, name)), name)

    return {rename(name): tensor for name, tensor in tensors.items()}


def _renamed_in_v4(model: Any, name: str, live: Collection[str]) -> str:
    candidates = [name, model._fix_state_dict_key_on_load(name)[0]]
    candidates += [re.sub(old, new, candidates[1]) for old, new in model._checkpoint_conversion_mapping.items()]
    prefix = f"{model.base_model_prefix}."
    variants = (variant for one in candidates for variant in (one, prefix + one, one.removeprefix(prefix)))
    return next((variant for variant in variants if variant in live), name)
