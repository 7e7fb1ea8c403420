"""DeepSpeed ZeRO: each parameter group is laid end to end in a flat master copy, which is cut evenly.

Trainable weights are read from those masters, because the model's own are rounded to 16 bits.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from typing_extensions import override

from trainer_fsdp_fix.backends.base import (
    Backend,
    Holder,
    Segment,
    Weight,
    group_ties,
    holder_of,
    is_engine,
    named_tensors,
    whole_weight,
)
from trainer_fsdp_fix.backends.optimizers import LiveOptimizer
from trainer_fsdp_fix.backends.plain import PlainBackend
from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.pieces import Spec

# By class of optimizer, the attributes with each group's parameters and with its master partition.
_LAYOUTS = {
    "DeepSpeedZeroOptimizer": ("bit16_groups", "single_partition_of_fp32_groups"),
    "BF16_Optimizer": ("bf16_groups", "fp32_groups_flat_partition"),
    "DeepSpeedZeroOptimizer_Stage3": ("fp16_groups", "fp32_partitioned_groups_flat"),
}
_INFERENCE_ONLY = "DeepSpeedZeRoOffload"
_ENGINE_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")
_SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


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

    @override
    def describe(self) -> str:
        return f"ZeRO-{self.stage}"

    @override
    def for_export(self, dtype: torch.dtype | None = None) -> Backend:
        if self.stage < 3:
            return PlainBackend(self.model)
        return ZeROBackend(self.model, use_masters=dtype == torch.float32)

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
        masters = {s.name: (holder.param, s) for holder in self._masters(tensors) for s in holder.segments}
        weights = []
        for names, tensor in tensors:
            if names[0] in masters:
                master, (_, shape, start, stop, offset) = masters[names[0]]
                data = master.detach()[offset : offset + stop - start]
            elif is_partitioned(tensor):
                shape, (start, stop) = tuple(tensor.ds_shape), _range_of(tensor)
                data = tensor.ds_tensor.detach()[: stop - start]
            else:
                weights.append(whole_weight(names, tensor))
                continue
            weights.append(Weight(names, Spec(data.dtype, shape), start, data, tensor.requires_grad))
        return weights

    @override
    def holders(self) -> list[Holder]:
        tensors = self._tensors()
        if self.stage == 0:
            return [holder_of(tensor, whole_weight(names, tensor)) for names, tensor in tensors]
        return self._masters(tensors)

    @override
    def refresh(self) -> None:
        zero = self._zero
        if self.stage == 3 and type(zero).__name__ in _LAYOUTS:
            zero.checkpoint_event_prologue()
            for index in range(len(zero.fp32_partitioned_groups_flat)):
                zero._reassign_or_swap_out_partitioned_parameters(index)
            zero.checkpoint_event_epilogue()
        elif self.stage == 3 and zero is not None:
            zero.partition_all_parameters()
        elif type(zero).__name__ in _LAYOUTS:
            zero.update_lp_params()

    def _tensors(self) -> list[tuple[tuple[str, ...], Any]]:
        return group_ties((name, tensor) for name, _, _, tensor in named_tensors(self.model))

    def _masters(self, tensors: list[tuple[tuple[str, ...], Any]]) -> list[Holder]:
        zero, kind = self._zero, type(self._zero).__name__
        if not self._use_masters or kind == _INFERENCE_ONLY or not is_zero_optimizer(zero):
            return []
        refuse_unsupported(self.engine.config)
        if kind not in _LAYOUTS or self.engine.has_moe_layers:
            what = "DeepSpeed's own MoE layers" if kind in _LAYOUTS else f"DeepSpeed's {kind}"
            raise UnsupportedSetupError(
                f"{what} cannot be saved. Use plain ZeRO stage 1, 2 or 3, as the bundled configs do."
            )
        names = {id(tensor): found[0] for found, tensor in tensors}
        cut = _stage_3_segments if self.stage == 3 else _stage_1_segments
        groups, masters = (getattr(zero, attribute) for attribute in _LAYOUTS[kind])
        if any(id(param) not in names for group in groups for param in group):
            raise UnsupportedSetupError(
                "the optimizer steps a parameter that is not in the model. Make it part of the model."
            )
        return [Holder(master, tuple(cut(group, names))) for group, master in zip(groups, masters, strict=True)]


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
        return {
            "engine": {name: getattr(self._engine, name) for name in _ENGINE_COUNTERS},
            "loss_scaler": {name: getattr(scaler, name) for name in _SCALER_STATE if getattr(scaler, "dynamic", False)},
        }

    @override
    def load_extra_state(self, state: Mapping[str, Any]) -> None:
        vars(self._engine).update(state.get("engine", {}))
        if getattr(scaler := getattr(self._zero, "loss_scaler", None), "dynamic", False):
            vars(scaler).update(state.get("loss_scaler", {}))


def _range_of(param: Any) -> tuple[int, int]:
    """A stage 3 parameter's part on this rank, without the padding."""
    share = param.ds_tensor.ds_numel
    start = min(param.ds_numel, share * dist.get_rank(param.ds_process_group))
    return start, min(param.ds_numel, start + share)


def _stage_3_segments(group: list[Any], names: Mapping[int, str]) -> Iterator[Segment]:
    offset = 0
    for param in group:
        yield Segment(names[id(param)], tuple(param.ds_shape), *_range_of(param), offset)
        offset += param.ds_tensor.ds_numel


def _stage_1_segments(group: list[Any], names: Mapping[int, str]) -> Iterator[Segment]:
    for param in group:
        if (mapping := param._hp_mapping) is None:
            yield Segment(names[id(param)], tuple(param.shape), 0, 0)
        else:
            part, place = mapping.lp_fragment_address, mapping.hp_fragment_address
            yield Segment(names[id(param)], tuple(param.shape), part.start, part.start + part.numel, place.start)
