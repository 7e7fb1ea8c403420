"""Presents a live optimizer's state by the names of the weights, so that it can be loaded with any sharding.

A slot is a key in the optimizer's state for one parameter. It holds either a tensor with one value for each element of
the parameter (`exp_avg`), which is presented as shards, or a counter (`step`), which is presented as a number. State
of any other kind, such as quantised or factored moments, is saved for each rank, by `optimizer_state_dict`.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.distributed.fsdp import FlatParameter

from trainer_fsdp_fix.backends import optimizer_bitsandbytes
from trainer_fsdp_fix.backends.base import Backend, OptimizerParam, Segment
from trainer_fsdp_fix.backends.dtensor import is_replicated_for, local
from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import LocalShard, TensorKey, TensorSpec

# The slots of torch's optimizers that are counters. If the parameter is a scalar too, only the name can tell.
_COUNTER_SLOTS = {"step", "mu_product", "eta", "mu"}
# Optimizers whose state looks element-wise for a flat parameter, but has another form for a matrix.
_SHAPE_DEPENDENT = {"Adafactor"}
DEEPSPEED_ADAMS = {"FusedAdam", "DeepSpeedCPUAdam"}
BITSANDBYTES = "bitsandbytes."
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class ScalarState(NamedTuple):
    """State that is one number for a whole parameter, such as `step`. `dtype` is `None` for a Python number."""

    value: float | int | None
    dtype: torch.dtype | None = None
    on_device: bool = False


@dataclass(frozen=True, eq=False)
class Group:
    """A parameter group. `options` is the live dictionary."""

    options: dict[str, Any]
    optimizer_params: list[OptimizerParam]

    @property
    def names(self) -> list[str]:
        """The names of the weights in the group."""
        return [segment.name for optimized in self.optimizer_params for segment in optimized.segments]


class LiveOptimizer:
    """An optimizer, with each of its parameters traced to the weights that lie in it.

    `models` are those whose parameters it may step, each under the prefix that its weights' names are to get.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, models: Mapping[str, Backend]) -> None:
        self.optimizer = optimizer
        self.is_bitsandbytes = optimizer_bitsandbytes.is_bitsandbytes(optimizer)
        self.kind = (BITSANDBYTES if self.is_bitsandbytes else "") + type(optimizer).__name__
        """The optimizer's class name. bitsandbytes reuses torch's class names with other slots, so it gets a prefix."""
        known = {
            id(optimized.param): _with_prefix(optimized, prefix)
            for prefix, backend in models.items()
            for optimized in backend.optimizer_params()
        }
        self._in_models = set(known)
        params = [param for group in optimizer.param_groups for param in group["params"]]
        self.params_outside_model = [param for param in params if id(param) not in known]
        """Parameters that belong to no model, such as a learnt temperature in a loss."""
        if len(self.params_outside_model) == len(params):
            raise UnsupportedSetupError(
                f"the optimizer ({self.kind}) holds none of the model's parameters, so its state cannot be saved. "
                "Create it after the model is wrapped, and do not use a layer-wise optimizer."
            )
        self.groups = [
            Group(group, [known[id(param)] for param in group["params"] if id(param) in known])
            for group in optimizer.param_groups
        ]

    @property
    def keeps_order(self) -> bool:
        """Whether its groups list parameters as the script gave them, which FSDP1's flat parameters do not."""
        return not any(isinstance(optimized.param, FlatParameter) for optimized in self.optimizer_params)

    @property
    def names(self) -> set[str]:
        """The names of the weights that it steps."""
        return {name for group in self.groups for name in group.names}

    @property
    def has_own_slot_layout(self) -> bool:
        """Whether some slot lists its elements in another order than the parameter, although its shape may match."""
        return False

    @property
    def optimizer_params(self) -> Iterator[OptimizerParam]:
        """The parameters of all its groups, except those that belong to no model."""
        return (optimized for group in self.groups for optimized in group.optimizer_params)

    def params_in_groups(self) -> AbstractContextManager[None]:
        """Return a block in which `param_groups` lists the parameters. ZeRO-3 empties them between steps."""
        return nullcontext()

    def extra_state(self) -> dict[str, Any]:
        """Return the state of a wrapper around the optimizer, such as DeepSpeed's loss scale."""
        return {}

    def load_extra_state(self, state: Mapping[str, Any]) -> None:
        """Restore what `extra_state` returned, possibly on another backend. What does not apply here is ignored."""

    @property
    def has_known_slots(self) -> bool:
        """Whether its state dict consists of its slots as they lie in memory, each for some weights of a model."""
        has_own_state_dict = type(self.optimizer).state_dict is not torch.optim.Optimizer.state_dict
        if has_own_state_dict and not self.is_bitsandbytes:  # bitsandbytes' state dict only nests the same slots.
            return False
        return not (self.params_outside_model or self.has_own_slot_layout)

    def elementwise_slots(self, optimized: OptimizerParam) -> dict[str, torch.Tensor]:
        """Return those of a parameter's slots that are tensors with one value for each of its elements."""
        state, like = self.optimizer.state.get(optimized.param, {}), optimized.at_rest
        return {
            slot: value
            for slot, value in state.items()
            if isinstance(slot, str) and not _is_counter(slot, value, like)
            # SGD's momentum starts as a clone of the gradient, which tensor parallelism may leave whole.
            if _is_elementwise(value, like) or (self.kind == "SGD" and is_replicated_for(value, like))
            # The kernels of bitsandbytes ignore strides.
            if not self.is_bitsandbytes or value.is_contiguous()
        }

    def is_elementwise(self) -> bool:
        """Return whether this rank's state is nothing but counters and tensors with one value for each element.

        Only then do `shards` and `counters` describe all of it.
        """
        if not self.has_known_slots or self.kind in _SHAPE_DEPENDENT:
            return False
        if any(is_keyed_by_parameter(option) for group in self.groups for option in group.options.values()):
            return False
        params = {id(optimized.param): optimized for optimized in self.optimizer_params}
        for param, state in self.optimizer.state.items():
            if isinstance(param, torch.Tensor) and id(param) not in self._in_models:
                continue  # Adagrad makes its state at once, and keeps it for parameters that FSDP2 has since replaced.
            if id(param) not in params:
                return False
            optimized = params[id(param)]
            for slot in state.keys() - self.elementwise_slots(optimized).keys():
                if not (isinstance(slot, str) and _is_counter(slot, state[slot], optimized.at_rest)):
                    return False
        return True

    def shards(
        self, item: str, slots_of: Callable[[torch.Tensor], Mapping[str, Any]] | None = None
    ) -> list[LocalShard]:
        """Return this rank's shard of each element-wise slot of each weight, as views of the live state.

        `slots_of` takes a parameter, and returns slots to use in place of the optimizer's state for it.
        """
        shards = []
        for optimized in self.optimizer_params:
            slots = slots_of(optimized.param) if slots_of else self.optimizer.state.get(optimized.param, {})
            for slot, value in slots.items():
                if is_replicated_for(value, optimized.at_rest):
                    key = TensorKey(item, optimized.segments[0].name, slot)
                    shards.append(LocalShard(key, TensorSpec.of(value), Region.whole(value.numel()), local(value)))
                elif not _is_counter(slot, value, optimized.at_rest):
                    data = local(value)
                    for segment in optimized.segments:
                        key, spec = TensorKey(item, segment.name, slot), TensorSpec(value.dtype, segment.shape)
                        part = _part(data, segment)
                        shards.append(
                            LocalShard(key, spec, segment.region, part, dim_order=segment.dim_order, tile=segment.tile)
                        )
        return shards

    def counters(self) -> dict[str, dict[str, ScalarState]]:
        """Return the counters by weight name and slot, leaving out the weights of which this rank holds nothing."""
        counters = {}
        for optimized in self.optimizer_params:
            if state := self.optimizer.state.get(optimized.param):
                found = {
                    slot: _counter(value)
                    for slot, value in state.items()
                    if _is_counter(slot, value, optimized.at_rest)
                }
                counters.update({segment.name: found for segment in optimized.segments if not segment.region.is_empty})
        return counters

    def allocate(
        self,
        group: Group,
        optimized: OptimizerParam,
        slots: Mapping[str, torch.dtype],
        counters: Mapping[str, ScalarState],
        *,
        zeroed: bool = True,
    ) -> None:
        """Replace one parameter's state by `counters` and by `slots` for a load to write into.

        A slot that the parameter already has keeps its memory. The optimizer takes no step. The slots need not be
        `zeroed` if the load will write all of their elements.
        """
        param = optimized.param
        if param.numel() == 0:  # FSDP1 never steps a parameter that is empty on this rank.
            return
        old = self.elementwise_slots(optimized)
        self.optimizer.state.pop(param, None)
        if not (slots or counters):
            return
        state: dict[str, Any] = {}
        for slot, counter in counters.items():
            value, dtype, on_device = self._as_step(counter, group) if slot == "step" else counter
            device = param.device if on_device else "cpu"
            state[slot] = value if dtype is None else torch.tensor(value, dtype=dtype, device=device)
        for slot, dtype in slots.items():
            if slot in old and old[slot].dtype == dtype:
                state[slot] = old[slot]
            elif self.is_bitsandbytes:
                state[slot] = optimizer_bitsandbytes.new_moment(self.optimizer, param, param.shape, dtype)
            else:
                state[slot] = torch.empty_like(param, dtype=dtype, requires_grad=False)
            if zeroed:
                local(state[slot]).zero_()
        self.optimizer.state[param] = state

    def state_dict(self) -> dict[str, Any]:
        """Return the optimizer's state dict. That of bitsandbytes is left flat, which it also accepts."""
        if self.is_bitsandbytes:
            return torch.optim.Optimizer.state_dict(self.optimizer)
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state dict of the optimizer, into the kind of memory that it would allocate itself."""
        if self.is_bitsandbytes:
            optimizer_bitsandbytes.load_state_dict(self.optimizer, state_dict)
        else:
            self.optimizer.load_state_dict(state_dict)

    def _as_step(self, step: ScalarState, group: Group) -> ScalarState:
        """Convert a saved `step` to the form in which this optimizer counts.

        A run may move between torch's Adam, which counts in a tensor, and DeepSpeed's, which count in an int. Any other
        optimizer gets its count back as it was saved.
        """
        on_device = bool(group.options.get("fused") or group.options.get("capturable"))
        if self.kind in DEEPSPEED_ADAMS:
            return ScalarState(int(step.value or 0))
        if type(self.optimizer).__module__.startswith("torch."):
            return ScalarState(step.value, step.dtype or torch.float32, on_device)
        return step._replace(on_device=step.on_device or on_device)


def is_keyed_by_parameter(option: object) -> bool:
    """Return whether an entry of a parameter group is really state. GrokAdamW keeps all of its state there."""
    return isinstance(option, dict) and any(isinstance(key, torch.Tensor) for key in option)


def _with_prefix(optimized: OptimizerParam, prefix: str) -> OptimizerParam:
    segments = tuple(segment._replace(name=prefix + segment.name) for segment in optimized.segments)
    return replace(optimized, segments=segments)


def _part(data: torch.Tensor, segment: Segment) -> torch.Tensor:
    """Return the view of a slot that belongs to one segment. A slot with only that one need not be contiguous."""
    return data if segment.region.numel == data.numel() else data.view(-1)[segment.in_param.slice]


def _is_counter(slot: str, value: object, param: torch.Tensor) -> bool:
    if type(value) is torch.Tensor:
        return value.ndim == 0 and (param.ndim > 0 or slot in _COUNTER_SLOTS)
    return value is None or type(value) in (int, float, bool)


def _is_elementwise(value: object, param: torch.Tensor) -> bool:
    """Return whether a slot's value is a dense tensor of floats with the shape and the sharding of its parameter."""
    if not isinstance(value, torch.Tensor) or value.shape != param.shape:
        return False
    same_sharding = all(
        getattr(value, name, None) == getattr(param, name, None) for name in ("placements", "device_mesh")
    )
    is_plain = type(local(value)) in _PLAIN_TENSORS and not value.is_sparse
    return same_sharding and is_plain and (value.is_floating_point() or value.is_complex())


def _counter(value: Any) -> ScalarState:
    if isinstance(value, torch.Tensor):
        return ScalarState(value.item(), value.dtype, value.device.type != "cpu")
    return ScalarState(value)
