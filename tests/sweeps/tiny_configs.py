"""Shrinks the default config of any transformers architecture, going by the names of its fields."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from transformers import PretrainedConfig

VOCABULARY = 101
_HEADS = 2
# transformers 4 gives every config the settings of `generate`, such as `top_k`. They are no sizes.
_INHERITED = {name: value for name, value in PretrainedConfig().to_dict().items() if value is not None}
_DEPTH = re.compile(r"(^|_)(layers|n_layer|depth|blocks)$|^num_.*layers")
_NOT_DEPTH = re.compile(r"dense|shared|feature|select")
_LAYER_INDEX = re.compile(r"(_layer|layer_(id|idx|index|indices|indexe|indice)|_indexe)s?$")
_HEAD_COUNT = re.compile(r"(^|_)(n?heads(_kv)?|n_head|num_head)$")
_HEAD_SIZE = re.compile(r"head_(dim|size)$|d_head$|^(d_kv|dim_head|kv_channels)$")
_WIDTH = re.compile(r"hidden_(size|dim)$|embed(ding)?_(dim|size)$|^(n_embd|dim|emb_dim|width|model_dim)$|d_model$")
_TOKEN = re.compile(r"token(_id|_index)?s?$|_id$|^(pad|bos|eos|unk|mask)_index$")
_LIMITS = {
    r"vocab(_size)?$": VOCABULARY,
    r"per_tok|(?<!index_)top_?k$|selected_experts|active_experts|^moe_k$": 2,
    r"^(n_groups?|num_groups?|num_expert_group|topk_group|mamba_n_groups)$": 1,
    r"^(first_k_dense_replace|num_dense_layers)$|shared_experts$": 1,
    r"experts$|expert_num$": 4,
    r"rank$|state_size$|d_state$|^(mamba_)?chunk_size$": 16,
    r"^(max_position_embeddings|n_positions|max_seq_len|max_sequence_length)$": 256,
    r"intermediate_(size|dim)|ffn_(dim|hidden)|^(d_ff|dff|d_inner|n_inner)$|(mlp|ff|feedforward)_(dim|size)$": 48,
}


class LoadTransform(NamedTuple):
    """One way to shrink. Which way suits an architecture is found by trying."""

    head_size: int | None = 16
    """`None` keeps each config's own, which its other fields may depend on."""
    layers: int | None = 2
    """The fewest to keep. `None` keeps all."""
    passes_all: bool = False
    """Whether the new config is given every field, or derives those that did not change."""
    fills_gaps: bool = False
    """Whether fields that default to `None` get a value. Some default configs describe no model without that."""
    cuts_unknown: bool = False
    """Whether to cut large sizes whose names no rule knows."""
    keeps_widths: bool = False


RECIPES = [
    LoadTransform(),
    LoadTransform(passes_all=True),
    LoadTransform(fills_gaps=True),
    LoadTransform(cuts_unknown=True),
    LoadTransform(fills_gaps=True, cuts_unknown=True, passes_all=True),
    LoadTransform(head_size=64),
    LoadTransform(head_size=128),
    LoadTransform(head_size=None),
    LoadTransform(head_size=None, fills_gaps=True, passes_all=True),
    LoadTransform(layers=None),
    LoadTransform(layers=None, fills_gaps=True, cuts_unknown=True, passes_all=True),
    LoadTransform(head_size=None, keeps_widths=True, passes_all=True),
]


def shrink(config: PretrainedConfig, recipe: LoadTransform) -> PretrainedConfig:
    """Return a small config of the same class. The class may reject the recipe with any exception."""
    return type(config)(**_arguments(config, recipe))


def _arguments(config: PretrainedConfig, recipe: LoadTransform) -> dict[str, Any]:
    fields = config.to_dict()
    changes = dict(_Shrinker(fields, recipe).changes())
    if fields.get("is_decoder"):
        changes["is_decoder"] = True
    for name, part in vars(config).items():
        if isinstance(part, PretrainedConfig):
            changes[name] = _arguments(part, recipe)
            if part.model_type:
                changes[name]["model_type"] = part.model_type
    if recipe.passes_all:
        return {name: value for name, value in fields.items() if name != "model_type"} | changes
    return changes


class _Shrinker:
    """The new values for the fields of one config, without its sub-configs."""

    def __init__(self, fields: dict[str, Any], recipe: LoadTransform) -> None:
        self._fields, self._recipe = fields, recipe
        self._old_width = self._first(_WIDTH)
        own_head_size = fields.get("head_dim") or (self._old_width or 32) // (self._first(_HEAD_COUNT) or _HEADS)
        self._head_size = recipe.head_size or own_head_size
        depths = {value for name, value in fields.items() if _is_depth(name, value) and value > 3}
        self._per_layer = {name for name, value in fields.items() if isinstance(value, list) and len(value) in depths}
        self._kept = list(range(max(depths, default=3))) if recipe.layers is None else self._one_layer_of_each_kind()

    def changes(self) -> Iterator[tuple[str, Any]]:
        for name, value in self._fields.items():
            if name in _INHERITED and value == _INHERITED[name]:
                continue
            if name in self._per_layer:
                small = [self._shrunk(name, value[index]) for index in self._kept if index < len(value)]
            elif name == "per_layer_config" and value:
                by_index = {int(index): part for index, part in value.items()}
                small = {
                    new: self._shrunk(name, by_index[old]) for new, old in enumerate(self._kept) if old in by_index
                }
            elif _is_depth(name, value):
                small = min(value, len(self._kept))
            elif value is None and self._recipe.fills_gaps:
                small = self._filler(name)
            else:
                small = self._shrunk(name, value)
            if small != value or name in self._per_layer:
                yield name, small

    def _one_layer_of_each_kind(self) -> list[int]:
        kept = set()
        for values in (self._fields[name] for name in self._per_layer):
            if isinstance(values[0], str):
                kept.update(values.index(kind) for kind in set(values))
        index = 0
        while len(kept) < self._recipe.layers:
            kept.add(index)
            index += 1
        return sorted(kept)

    def _first(self, pattern: re.Pattern[str]) -> int | None:
        values = (value for name, value in self._fields.items() if pattern.search(name))
        return next((value for value in values if type(value) is int and value > 0), None)

    def _filler(self, name: str) -> Any:
        if name == "vocabulary_map":
            return {"<image>": 3}
        if name.endswith("layer_types"):
            return ["dense" if name.startswith("mlp") else "full_attention"] * len(self._kept)
        if name.endswith(("pad_token_id", "mask_token_id")):
            return 1
        if _HEAD_SIZE.search(name):
            return self._head_size
        if _HEAD_COUNT.search(name):
            return _HEADS
        return _limit_of(name)

    def _shrunk(self, name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._shrunk(str(key), item) for key, item in value.items()}
        if name.endswith("rope_section") and value and self._recipe.head_size == 16:
            return [2, 3, 3] if len(value) == 3 else [8 // len(value)] * len(value)
        if isinstance(value, list | tuple):
            return type(value)(self._shrunk(name.removesuffix("s"), item) for item in value)
        if type(value) is not int or value <= 0:
            return value
        if _TOKEN.search(name) and not re.search("num|max|per_tok", name):
            return value if value < VOCABULARY else 30 + value % (VOCABULARY - 30)
        if _LAYER_INDEX.search(name) and not re.search("per_layer|^num|^n_", name):
            return value if self._recipe.layers is None else min(value, len(self._kept) - 1)
        if limit := _limit_of(name):
            return min(value, limit)
        return value if self._recipe.keeps_widths else self._narrowed(name, value)

    def _narrowed(self, name: str, value: int) -> int:
        width = _HEADS * self._head_size
        if name in ("mamba_n_heads", "num_heads") and (expand := self._first(re.compile("expand$"))):
            return _HEADS * expand  # The heads of a state-space layer span its expanded width.
        if name == "mamba_d_ssm":
            return width * self._fields["mamba_expand"]
        if _HEAD_COUNT.search(name):
            return min(value, _HEADS)
        if re.search(r"(rope|rotary)_(head_)?dim$|nope_head_dim", name):
            return self._head_size // 2 if self._recipe.head_size else value
        if _HEAD_SIZE.search(name):
            return self._recipe.head_size or value
        if _WIDTH.search(name):
            return width
        if self._recipe.cuts_unknown and value >= 64 and re.search("size|dim|channel|group|filter|latent|^d_", name):
            return width
        return value


def _is_depth(name: str, value: Any) -> bool:
    return type(value) is int and bool(_DEPTH.search(name)) and not _NOT_DEPTH.search(name)


def _limit_of(name: str) -> int | None:
    return next((limit for pattern, limit in _LIMITS.items() if re.search(pattern, name)), None)
