"""What a checkpoint records of an optimizer beside its tensors, in `optimizer/state.pt`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from trainer_fsdp_fix.backends.optimizer import ScalarState

NOT_STATE = {"params", "param_names", "fused", "foreach", "capturable", "differentiable"}
"""The entries of a parameter group that are not saved. They choose an implementation or list parameters, so they
belong to the machine and the layout rather than to the run."""

Scalars = Mapping[str, Mapping[str, ScalarState]]
"""The state that is one number for a whole parameter, by the parameter's name and the slot."""


class SavedGroup(NamedTuple):
    """A parameter group: the names of its parameters, and its learning rate and other options."""

    names: list[str]
    options: dict[str, Any]


class PerRankFiles(NamedTuple):
    """The per-rank files of an optimizer whose state is not element-wise."""

    by_layout: Mapping[str, str]
    """The file for each layout hash. Ranks with the same shards and the same state share a file."""
    by_rank: Mapping[int, str]
    """The files of the ranks whose state differs from that of others with the same shards."""


@dataclass(frozen=True)
class OptimizerMetadata:
    """An optimizer's state is the slots that the manifest lists, and either `scalars` or the `per_rank` files."""

    kind: str | None
    """The name of its class, which other programs do not record."""
    groups: Sequence[SavedGroup]
    extra: Mapping[str, Any]
    """What DeepSpeed counts beside the optimizer, such as its loss scale."""
    added: Sequence[str] = ()
    """The parameters that joined the optimizer after training had begun."""
    dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)
    """The type in which the optimizer stepped each parameter."""
    scalars: Scalars = field(default_factory=dict)
    per_rank: PerRankFiles | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the content of the file, in types that `weights_only` loading accepts."""
        content = {
            "class": self.kind,
            "groups": [group._asdict() for group in self.groups],
            "extra": self.extra,
            "added": list(self.added),
        }
        if self.per_rank:
            return content | {"opaque": self.per_rank.by_layout, "by_rank": self.per_rank.by_rank}
        counters = {name: {slot: tuple(value) for slot, value in slots.items()} for name, slots in self.scalars.items()}
        return content | {"dtypes": self.dtypes, "counters": counters}

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> "OptimizerMetadata":
        """Parse the content of the file. Format 1 lacks `added` and `by_rank`."""
        scalars = {
            name: {slot: ScalarState(*value) for slot, value in slots.items()}
            for name, slots in content.get("counters", {}).items()
        }
        return cls(
            kind=content["class"],
            groups=[SavedGroup(group["names"], group["options"]) for group in content["groups"]],
            extra=content["extra"],
            added=content.get("added", ()),
            dtypes=content.get("dtypes", {}),
            scalars=scalars,
            per_rank=PerRankFiles(content["opaque"], content.get("by_rank", {})) if "opaque" in content else None,
        )
