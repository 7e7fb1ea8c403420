"""DeepSpeed ZeRO: each parameter group is laid end to end in a flat master copy, which is cut evenly.

Trainable weights are read from those masters, because the model's own are rounded to 16 bits.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch
from torch import nn
from typing_extensions import override

from trainer_fsdp_fix.backends import zero_buffers
from trainer_fsdp_fix.backends.base import (
    Backend,
    BackendKind,
    GatheredUnit,
    OptimizerParam,
    Weight,
    optimizer_param_of,
    whole_weight,
)
from trainer_fsdp_fix.backends.modules import group_ties, is_engine, named_modules, named_tensors
from trainer_fsdp_fix.backends.optimizer import LiveOptimizer
from trainer_fsdp_fix.backends.replicated import ReplicatedBackend
from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.sharding.names import LOSS_SCALER_FIELDS
from trainer_fsdp_fix.sharding.shard import TensorSpec

_INFERENCE_ONLY = "DeepSpeedZeRoOffload"
_ENGINE_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")


def refuse_unsupported(config: Mapping[str, Any]) -> None:
    """Raise if a DeepSpeed config puts state where no piece of ours reaches."""
    zero = config.get("zero_optimization") or {}
    offloads = [zero.get(name) or {} for name in ("offload_optimizer", "offload_param")]
    problems = {
        "NVMe offload": any(offload.get("device") == "nvme" for offload in offloads),
        "partial offload (a ratio below 1)": offloads[0].get("ratio", 1) < 1,
        "quantised frozen weights": zero.get("zero_quantized_nontrainable_weights"),
        "tensor parallelism": (config.get("tensor_parallel") or {}).get("autotp_size", 1) > 1,
    }
    for problem in (name for name, present in problems.items() if present):
        raise UnsupportedSetupError(
            f"DeepSpeed with {problem} cannot be saved. Use a bundled config, such as zero3_offload."
        )


def is_partitioned(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "ds_id")


def full_numel(tensor: torch.Tensor) -> int:
    return int(getattr(tensor, "ds_numel", tensor.numel()))


class ZeROBackend(Backend):
    """`model` is an engine, or a model that `zero.Init` has partitioned and that has no engine yet."""

    def __init__(self, model: nn.Module, *, use_masters: bool = True) -> None:
        super().__init__(model)
        self.engine = cast(Any, model if is_engine(model) else None)
        self.stage = 3 if self.engine is None else int(self.engine.zero_optimization_stage())
        self.sharded = self.stage > 0
        self._zero: Any = self.engine.optimizer if self.engine else None
        self._use_masters = use_masters
        self.has_masters = use_masters and type(self._zero).__name__ in zero_buffers.OPTIMIZER_ATTRIBUTES

    @property
    @override
    def kind(self) -> BackendKind:
        return BackendKind.ZERO

    @override
    def label(self) -> str:
        return f"ZeRO-{self.stage}"

    @override
    def for_export(self, dtype: torch.dtype | None = None) -> Backend:
        if self.stage < 3:
            return ReplicatedBackend(self.model)
        return ZeROBackend(self.model, use_masters=dtype == torch.float32)

    @override
    def as_computed(self) -> Backend:
        view = ZeROBackend(self.model, use_masters=False)
        view.masters = self
        return view

    @override
    def has_diverged(self) -> bool:
        """A schedule-free optimizer changes the masters for an evaluation, and a callback may edit the model's copy."""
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
        known = set(map(id, self.engine.param_names))
        return [names[0] for names, tensor in self._tensors() if tensor.requires_grad and id(tensor) not in known]

    @override
    def weights(self) -> list[Weight]:
        tensors = self._tensors()
        masters = {s.name: (optimized.param, s) for optimized in self._masters(tensors) for s in optimized.segments}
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
        return weights

    @override
    def optimizer_params(self) -> list[OptimizerParam]:
        tensors = self._tensors()
        if self.stage == 0:
            return [optimizer_param_of(tensor, whole_weight(names, tensor)) for names, tensor in tensors]
        return self._masters(tensors)

    @override
    def sync_compute_weights(self) -> None:
        zero = self._zero
        if self.stage < 3:
            if self.has_masters:
                zero.update_lp_params()
            return
        is_training = hasattr(zero, "checkpoint_event_prologue")
        if is_training:
            zero.checkpoint_event_prologue()
            for index in range(len(self._groups()) if self.has_masters else 0):
                zero._reassign_or_swap_out_partitioned_parameters(index)
        elif zero is not None:
            zero.partition_all_parameters()
        for _, tensor in self._tensors():
            if is_partitioned(tensor):  # hpZ keeps a copy on each node, and drops only those of trainable weights.
                tensor.ds_secondary_tensor = None
        if is_training:
            zero.checkpoint_event_epilogue()

    @override
    @contextlib.contextmanager
    def probing(self) -> Iterator[None]:
        """`sync_compute_weights` overwrites the compute weights, so any that had diverged are restored afterwards."""
        diverged = [
            (group.master.data, _on_host(group.partition))
            for group in (self._groups() if self.has_masters else ())
            if not zero_buffers.rounds_to(group.master.data, group.partition.data)
        ]
        gathered = [(tensor, _on_host(tensor)) for _, tensor in self._tensors() if self._stays_gathered(tensor)]
        try:
            with self._params_in_buffer():
                yield
        finally:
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
        if self.stage < 3:
            yield contextlib.nullcontext({names[0]: tensor for names, tensor in self._tensors()})
            return
        from deepspeed.runtime.zero import GatheredParameters

        @contextlib.contextmanager
        def gathered(params: dict[str, Any]) -> Iterator[dict[str, torch.Tensor]]:
            with GatheredParameters(list(params.values())):
                yield params

        for prefix, module in named_modules(self.model):
            if params := {prefix + name: param for name, param in module.named_parameters(recurse=False)}:
                yield gathered(params)

    def _stays_gathered(self, tensor: Any) -> bool:
        """Stage 3 keeps small parameters whole between steps. The forward pass uses that copy, and scripts edit it."""
        if not (is_partitioned(tensor) and tensor.ds_persist and tensor.ds_status.name == "AVAILABLE"):
            return False
        return not (self.engine and self.engine.zero_quantized_weights())  # The gathered copy has lost precision.

    def _tensors(self) -> list[tuple[tuple[str, ...], Any]]:
        return group_ties((name, tensor) for name, _, _, tensor in named_tensors(self.model))

    def _groups(self) -> list[zero_buffers.Group]:
        zero, kind = self._zero, type(self._zero).__name__
        if kind == _INFERENCE_ONLY or not is_zero_optimizer(zero):
            return []
        refuse_unsupported(self.engine.config)
        unsupported = {
            kind: kind not in zero_buffers.OPTIMIZER_ATTRIBUTES,
            "own MoE layers": self.engine.has_moe_layers,
            "ZenFlow": getattr(zero, "zenflow", False),  # It keeps part of the state in a second optimizer.
        }
        for what in (name for name, present in unsupported.items() if present):
            raise UnsupportedSetupError(
                f"DeepSpeed's {what} cannot be saved. Use plain ZeRO stage 1, 2 or 3, as the bundled configs do."
            )
        return zero_buffers.groups_of(zero, self.stage)

    def _masters(self, tensors: list[tuple[tuple[str, ...], Any]]) -> list[OptimizerParam]:
        if self.stage == 3 and not self._use_masters:
            return []
        names, groups = {id(tensor): found[0] for found, tensor in tensors}, self._groups()
        if any(id(param) not in names for group in groups for param in group.params):
            raise UnsupportedSetupError(
                "the optimizer steps a parameter that is not in the model. Make it part of the model."
            )
        cut = zero_buffers.stage_3_segments if self.stage == 3 else zero_buffers.stage_1_segments
        with self._params_in_buffer():
            return [OptimizerParam(group.master, tuple(cut(group, names))) for group in groups]

    @contextlib.contextmanager
    def _params_in_buffer(self) -> Iterator[None]:
        """For the length of the block, undo a script's assignments to `param.data`, as the next step would."""
        can_undo = hasattr(self._zero, "_update_model_bit16_weights")
        assigned = []
        for index, group in enumerate(self._groups() if can_undo else ()):
            if outside := [
                (param, param.data) for param in group.params if not zero_buffers.lies_in(group.partition, param)
            ]:
                assigned += outside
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


def is_zero_optimizer(optimizer: object) -> bool:
    """Whether it is one of DeepSpeed's wrappers around an ordinary optimizer."""
    return any(kind.__name__ == "DeepSpeedOptimizer" for kind in type(optimizer).__mro__)


class ZeROOptimizer(LiveOptimizer):
    def __init__(self, zero: Any, models: Mapping[str, Backend]) -> None:
        self._zero = zero
        self._engine = next(model.engine for model in models.values() if getattr(model, "_zero", None) is zero)  # type: ignore[attr-defined]
        self.optimizer = zero.optimizer
        with self.params_in_groups():
            super().__init__(zero.optimizer, models)

    @property
    @override
    def has_own_slot_layout(self) -> bool:
        """At stages 1 and 2, Muon keeps the whole momentum of each matrix of which the rank has a part."""
        is_plain = type(self._zero).__name__ == "DeepSpeedZeroOptimizer" and not self._zero.cpu_offload
        if not (is_plain and "muon" in self.kind.lower()):
            return False
        optimizer_params = (
            optimized for group in self.groups if group.options.get("use_muon") for optimized in group.optimizer_params
        )
        return not all(map(zero_buffers.has_whole_tensors_only, optimizer_params))

    @override
    @contextlib.contextmanager
    def params_in_groups(self) -> Iterator[None]:
        """Between steps, stage 3 keeps its optimizer's groups empty."""
        homes = getattr(self._zero, "sub_group_to_group_id", {})
        for index, home in homes.items():
            self.optimizer.param_groups[home]["params"].append(self._zero.fp32_partitioned_groups_flat[index])
        try:
            yield
        finally:
            for home in homes.values():
                self.optimizer.param_groups[home]["params"] = []

    @override
    def extra_state(self) -> dict[str, Any]:
        scaler = getattr(self._zero, "loss_scaler", None)
        autocast = getattr(self._zero, "torch_autocast_gradscaler", None)
        return {
            "autocast_scaler": autocast.state_dict() if autocast else {},
            "engine": {name: getattr(self._engine, name) for name in _ENGINE_COUNTERS},
            "loss_scaler": {
                name: getattr(scaler, name) for name in LOSS_SCALER_FIELDS if getattr(scaler, "dynamic", False)
            },
        }

    @override
    def load_extra_state(self, state: Mapping[str, Any]) -> None:
        vars(self._engine).update(state.get("engine", {}))
        if (autocast := getattr(self._zero, "torch_autocast_gradscaler", None)) and state.get("autocast_scaler"):
            autocast.load_state_dict(state["autocast_scaler"])
        if getattr(scaler := getattr(self._zero, "loss_scaler", None), "dynamic", False):
            vars(scaler).update(state.get("loss_scaler", {}))


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)
