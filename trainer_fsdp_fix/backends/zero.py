"""DeepSpeed ZeRO: each parameter group is laid end to end in a flat master copy, which is cut evenly.

Trainable weights are read from those masters, because the model's own are rounded to 16 bits.
"""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

import torch
from torch import nn
from typing_extensions import override

from trainer_fsdp_fix.backends import autotp, zero_buffers
from trainer_fsdp_fix.backends.base import (
    Backend,
    BackendKind,
    GatheredUnit,
    OptimizerParam,
    Segment,
    Weight,
    optimizer_param_of,
    whole_weight,
)
from trainer_fsdp_fix.backends.modules import TiedTensor, distinct_tensors, is_engine, named_modules, trainable_except
from trainer_fsdp_fix.backends.optimizer import LiveOptimizer
from trainer_fsdp_fix.backends.replicated import ReplicatedBackend
from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.sharding.names import LOSS_SCALER_FIELDS
from trainer_fsdp_fix.sharding.shard import TensorSpec

# The class that stands in for the optimizer in a stage 3 engine that has none.
_INFERENCE_ONLY = "DeepSpeedZeRoOffload"
_ENGINE_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")


def refuse_unsupported(config: Mapping[str, Any]) -> None:
    """Raise if a DeepSpeed config keeps state in a place or a form that this backend cannot present as shards."""
    zero = config.get("zero_optimization") or {}
    optimizer_offload, param_offload = zero.get("offload_optimizer") or {}, zero.get("offload_param") or {}
    problems = {
        "NVMe offload": "nvme" in (optimizer_offload.get("device"), param_offload.get("device")),
        "partial offload (a ratio below 1)": optimizer_offload.get("ratio", 1) < 1,
        "quantised frozen weights": zero.get("zero_quantized_nontrainable_weights"),
    }
    for problem, is_present in problems.items():
        if is_present:
            raise UnsupportedSetupError(
                f"DeepSpeed with {problem} cannot be saved. Use a bundled config, such as zero3_offload."
            )


def is_partitioned(tensor: torch.Tensor) -> bool:
    """Return whether stage 3 has partitioned a parameter."""
    return hasattr(tensor, "ds_id")


def full_numel(tensor: torch.Tensor) -> int:
    """Return the number of elements that a tensor has before stage 3 partitions it."""
    return int(getattr(tensor, "ds_numel", tensor.numel()))


class ZeROBackend(Backend):
    """A `DeepSpeedEngine` of any stage, or a model without one that ZeRO-3 has partitioned or AutoTP has cut.

    Without `use_masters`, `weights` are the copy that the forward pass uses.
    """

    def __init__(self, model: nn.Module, *, use_masters: bool = True) -> None:
        super().__init__(model)
        self.engine = cast(Any, model if is_engine(model) else None)
        if self.engine:
            if self.engine.pipeline_parallelism:
                raise UnsupportedSetupError(
                    "DeepSpeed's pipeline parallelism (PipelineModule) cannot be saved. Use plain ZeRO, or AutoTP."
                )
            self.stage = int(self.engine.zero_optimization_stage())
            self._has_tp = int(getattr(self.engine, "autotp_size", lambda: 1)()) > 1
        else:
            self.stage = 3 if any(map(is_partitioned, model.parameters())) else 0
            self._has_tp = any(map(autotp.is_cut, model.parameters()))
        self.sharded = self.stage > 0 or self._has_tp
        self._zero: Any = self.engine.optimizer if self.engine else None
        if not getattr(self._zero, "using_real_optimizer", True):  # A bf16 engine for inference has an empty wrapper.
            self._zero = None
        self._use_masters = use_masters
        self.has_masters = use_masters and type(self._zero).__name__ in zero_buffers.OPTIMIZER_ATTRIBUTES

    @property
    @override
    def kind(self) -> BackendKind:
        return BackendKind.ZERO

    @override
    def label(self) -> str:
        return f"ZeRO-{self.stage} TP" if self._has_tp else f"ZeRO-{self.stage}"

    @property
    @override
    def splits_layers(self) -> bool:
        return self._has_tp

    @override
    def for_export(self, dtype: torch.dtype | None = None) -> Backend:
        if self.stage < 3 and not self._has_tp:  # Every rank has the whole model.
            return ReplicatedBackend(self.model)
        return ZeROBackend(self.model, use_masters=dtype == torch.float32)

    @override
    def as_computed(self) -> Backend:
        view = ZeROBackend(self.model, use_masters=False)
        view.masters = self
        return view

    @override
    def has_diverged(self) -> bool:
        # A schedule-free optimizer changes the masters for an evaluation, and a callback may edit the model's copy.
        pairs = zip(self.weights(), self.as_computed().weights(), strict=True)
        return not all(
            zero_buffers.rounds_to(master.data, computed.data) for master, computed in pairs if master.trainable
        )

    @override
    def compute_device(self) -> torch.device:
        return self.engine.device if self.engine else super().compute_device()

    @override
    def unsynchronised(self) -> list[str]:
        if not is_zero_optimizer(self._zero):
            return []
        return trainable_except(self.model, self.engine.param_names)

    @override
    def weights(self) -> list[Weight]:
        tensors = distinct_tensors(self.model)
        masters = {
            segment.name: (master.param, segment) for master in self._masters(tensors) for segment in master.segments
        }
        weights = []
        for names, tensor in tensors:
            if names[0] in masters:
                master, segment = masters[names[0]]
                shape, region = segment.shape, segment.region
                data = master.detach()[segment.in_param.slice] if self._use_masters else region.read(tensor.detach())
            elif is_partitioned(tensor):
                shape, region = tuple(tensor.ds_shape), zero_buffers.region_of(tensor)
                data = tensor.ds_tensor.detach()[: region.numel]
                if not self._use_masters and self._stays_gathered(tensor):
                    data = region.read(tensor.detach())
            else:
                weights.append(whole_weight(names, tensor))
                continue
            weights.append(Weight(names, TensorSpec(data.dtype, shape), region, data, tensor.requires_grad))
        places = self._places(tensors)
        return [places[weight.name].of_weight(weight) if weight.name in places else weight for weight in weights]

    @override
    def optimizer_params(self) -> list[OptimizerParam]:
        tensors = distinct_tensors(self.model)
        if self.stage == 0 and not is_zero_optimizer(self._zero):
            params = [optimizer_param_of(tensor, whole_weight(names, tensor)) for names, tensor in tensors]
        else:
            params = self._masters(tensors)
        if not (places := self._places(tensors)):
            return params

        def placed(segment: Segment) -> Segment:
            return places[segment.name].of_segment(segment) if segment.name in places else segment

        return [dataclasses.replace(param, segments=tuple(map(placed, param.segments))) for param in params]

    @override
    def sync_compute_weights(self) -> None:
        zero = self._zero
        if self.stage < 3:
            if self.has_masters:
                zero.update_lp_params()
            return
        # Release the gathered parameters, copy the masters into the partitions, and gather the small ones again.
        is_training = hasattr(zero, "checkpoint_event_prologue")
        if is_training:
            zero.checkpoint_event_prologue()
            for index in range(len(self._master_groups())):
                zero._reassign_or_swap_out_partitioned_parameters(index)
        elif zero is not None:
            zero.partition_all_parameters()
        for _, tensor in distinct_tensors(self.model):
            if is_partitioned(tensor):  # hpZ keeps a copy on each node, and drops only those of trainable weights.
                tensor.ds_secondary_tensor = None
        if is_training:
            _gather_each(zero.persistent_parameters)
            zero.checkpoint_event_epilogue()

    @override
    @contextlib.contextmanager
    def probing(self) -> Iterator[None]:
        """Afterwards, restore any compute weights that had diverged, since `sync_compute_weights` overwrites them."""
        diverged = [
            (group.master.data, _on_host(group.partition))
            for group in self._master_groups()
            if not zero_buffers.rounds_to(group.master.data, group.partition.data)
        ]
        gathered = [
            (tensor, _on_host(tensor)) for _, tensor in distinct_tensors(self.model) if self._stays_gathered(tensor)
        ]
        try:
            with self._params_in_buffer():
                yield
        finally:
            # Pass the old compute weights through the masters, so that DeepSpeed itself spreads them to every copy.
            with contextlib.ExitStack() as restore:
                for master, computed in diverged:
                    restore.callback(master.copy_, _on_host(master))
                    master.copy_(computed)
                self.sync_compute_weights()
            for tensor, values in gathered:
                if self._stays_gathered(tensor):
                    tensor.data.copy_(values)

    @override
    def gathered_units(self) -> Iterator[GatheredUnit]:
        from deepspeed.runtime.zero import GatheredParameters

        @contextlib.contextmanager
        def gathered(params: dict[str, Any]) -> Iterator[Mapping[str, torch.Tensor]]:
            _gather_each(params.values())
            # `GatheredParameters` finds them gathered already, and only releases them at the end.
            with GatheredParameters(list(params.values())), autotp.gathered(params) as whole:
                yield whole

        if self.stage < 3 and not self._has_tp:
            yield contextlib.nullcontext({names[0]: tensor for names, tensor in distinct_tensors(self.model)})
            return

        for prefix, module in named_modules(self.model):
            if params := {prefix + name: param for name, param in module.named_parameters(recurse=False)}:
                yield gathered(params)

    def has_masters_for(self, params: Iterable[Any]) -> bool:
        """Return whether this engine steps any of these parameters, and no later engine has taken them over."""
        if self.stage == 3:
            return self.has_masters and any(getattr(param, "_z3_optimizer", None) is self._zero for param in params)
        groups = self._master_groups()
        return any(param.numel() and zero_buffers.lies_in(one.partition, param) for param in params for one in groups)

    def _places(self, tensors: list[TiedTensor]) -> dict[str, autotp.Place]:
        """Return where the parameters that AutoTP has cut lie in their weights, by name."""
        if not self._has_tp:
            return {}
        return {names[0]: place for names, tensor in tensors if (place := autotp.place_of(names[0], tensor))}

    def _stays_gathered(self, tensor: Any) -> bool:
        """Return whether the forward pass uses an exact, whole copy of a parameter that persists between steps.

        Stage 3 keeps such copies of small parameters, and a script that edits the parameter changes only that copy.
        """
        if not (is_partitioned(tensor) and tensor.ds_persist and tensor.ds_status.name == "AVAILABLE"):
            return False
        return not (self.engine and self.engine.zero_quantized_weights())  # The gathered copy has lost precision.

    def _master_groups(self) -> list[zero_buffers.Group]:
        return self._groups() if self.has_masters else []

    def _groups(self) -> list[zero_buffers.Group]:
        """Return the optimizer's flat buffers, if it has any. Raises for a set-up that is not supported."""
        zero, kind = self._zero, type(self._zero).__name__
        if kind == _INFERENCE_ONLY or not is_zero_optimizer(zero):
            return []
        refuse_unsupported(self.engine.config)
        unsupported = {
            kind: kind not in zero_buffers.OPTIMIZER_ATTRIBUTES,
            "own MoE layers": self.engine.has_moe_layers,
            "ZenFlow": getattr(zero, "zenflow", False),  # It keeps part of the state in a second optimizer.
        }
        for what, is_present in unsupported.items():
            if is_present:
                raise UnsupportedSetupError(
                    f"DeepSpeed's {what} cannot be saved. Use plain ZeRO stage 1, 2 or 3, as the bundled configs do."
                )
        return zero_buffers.groups_of(zero, self.stage)

    def _masters(self, tensors: list[TiedTensor]) -> list[OptimizerParam]:
        """Return this rank's partitions of the master weights, which are what the wrapped optimizer steps."""
        if self.stage == 3 and not self._use_masters:
            return []
        names, groups = {id(tied.tensor): tied.names[0] for tied in tensors}, self._groups()
        if any(id(param) not in names for group in groups for param in group.params):
            raise UnsupportedSetupError(
                "the optimizer steps a parameter that is not in the model. Make it part of the model."
            )
        segments_of = zero_buffers.stage_3_segments if self.stage == 3 else zero_buffers.stage_1_segments
        with self._params_in_buffer():
            return [OptimizerParam(group.master, tuple(segments_of(group, names))) for group in groups]

    @contextlib.contextmanager
    def _params_in_buffer(self) -> Iterator[None]:
        """For the length of the block, undo a script's assignments to `param.data`, as the next step would."""
        assigned = []
        if hasattr(self._zero, "_update_model_bit16_weights"):
            for index, group in enumerate(self._groups()):
                outside = [param for param in group.params if not zero_buffers.lies_in(group.partition, param)]
                if outside:
                    assigned += [(param, param.data) for param in outside]
                    self._zero._update_model_bit16_weights(index)
        try:
            yield
        finally:
            for param, data in assigned:
                param.data = data


def release_engine(engine: Any) -> None:
    """Take a stage 3 engine for inference off its model, so that another can be built on it."""
    engine.optimizer.partition_all_parameters()
    engine.destroy()
    hooks = engine.module._forward_pre_hooks  # DeepSpeed 0.16.0 leaves one behind, which fails under the next engine.
    for key in [key for key, hook in hooks.items() if getattr(hook, "__module__", "").startswith("deepspeed.")]:
        del hooks[key]


def is_zero_optimizer(optimizer: object) -> bool:
    """Return whether `optimizer` is one of DeepSpeed's wrappers around an ordinary one, without importing DeepSpeed."""
    return any(kind.__name__ == "DeepSpeedOptimizer" for kind in type(optimizer).__mro__)


class ZeROOptimizer(LiveOptimizer):
    """The optimizer inside DeepSpeed's wrapper `zero`, with the engine's counters and loss scale as extra state."""

    def __init__(self, zero: Any, models: Mapping[str, Backend]) -> None:
        self._zero = zero
        self._engine = next(
            model.engine for model in models.values() if isinstance(model, ZeROBackend) and model._zero is zero
        )
        self.optimizer = zero.optimizer
        with self.params_in_groups():
            super().__init__(zero.optimizer, models)

    @property
    @override
    def has_own_slot_layout(self) -> bool:
        # At stages 1 and 2, Muon keeps the whole momentum of each matrix of which the rank has a part.
        is_on_device = type(self._zero).__name__ == "DeepSpeedZeroOptimizer" and not self._zero.cpu_offload
        if not (is_on_device and "muon" in self.kind.lower()):
            return False
        params = (param for group in self.groups if group.options.get("use_muon") for param in group.optimizer_params)
        return not all(map(zero_buffers.has_whole_tensors_only, params))

    @override
    @contextlib.contextmanager
    def params_in_groups(self) -> Iterator[None]:
        """Put the master partitions into the optimizer's groups, which stage 3 keeps empty between steps."""
        group_of = getattr(self._zero, "sub_group_to_group_id", {})
        for index, group in group_of.items():
            self.optimizer.param_groups[group]["params"].append(self._zero.fp32_partitioned_groups_flat[index])
        try:
            yield
        finally:
            for group in group_of.values():
                self.optimizer.param_groups[group]["params"] = []

    @override
    def extra_state(self) -> dict[str, Any]:
        scaler, autocast = self._dynamic_loss_scaler(), self._autocast_scaler()
        return {
            "autocast_scaler": autocast.state_dict() if autocast else {},
            "engine": {name: getattr(self._engine, name) for name in _ENGINE_COUNTERS},
            "loss_scaler": {name: getattr(scaler, name) for name in LOSS_SCALER_FIELDS} if scaler else {},
        }

    @override
    def load_extra_state(self, state: Mapping[str, Any]) -> None:
        scaler, autocast = self._dynamic_loss_scaler(), self._autocast_scaler()
        vars(self._engine).update(state.get("engine", {}))
        if autocast and state.get("autocast_scaler"):
            autocast.load_state_dict(state["autocast_scaler"])
        if scaler:
            vars(scaler).update(state.get("loss_scaler", {}))

    def _dynamic_loss_scaler(self) -> Any:
        """Return DeepSpeed's own loss scaler, or `None` if there is none or its scale is fixed."""
        scaler = getattr(self._zero, "loss_scaler", None)
        return scaler if getattr(scaler, "dynamic", False) else None

    def _autocast_scaler(self) -> Any:
        """Return torch's `GradScaler`, which DeepSpeed uses under `torch_autocast`, or `None`."""
        return getattr(self._zero, "torch_autocast_gradscaler", None)


def _gather_each(params: Iterable[Any]) -> None:
    """Gather those of `params` that stage 3 has partitioned, one at a time. Every rank must call it.

    Given several at once, older DeepSpeed waits only for the last, and over gloo that one can be the first to arrive.
    """
    for param in filter(is_partitioned, params):
        param.all_gather()


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)
