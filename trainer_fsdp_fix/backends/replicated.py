"""One process, or DDP: every rank holds whole tensors."""

import torch
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from trainer_fsdp_fix.backends.base import (
    Backend,
    BackendKind,
    OptimizerParam,
    Weight,
    optimizer_param_of,
    whole_weight,
)
from trainer_fsdp_fix.backends.modules import distinct_tensors, trainable_except


class ReplicatedBackend(Backend):
    """A model without sharding, whether or not DDP wraps it."""

    sharded = False

    @property
    @override
    def kind(self) -> BackendKind:
        return BackendKind.UNSHARDED if self._ddp() is None else BackendKind.DDP

    @override
    def weights(self) -> list[Weight]:
        return [self._weight(names, tensor) for names, tensor in distinct_tensors(self.model)]

    @override
    def optimizer_params(self) -> list[OptimizerParam]:
        return [
            optimizer_param_of(tensor, self._weight(names, tensor)) for names, tensor in distinct_tensors(self.model)
        ]

    @override
    def unsynchronised(self) -> list[str]:
        """Return the parameters that were added after DDP wrapped the model, unless DDP was told to ignore some."""
        ddp = self._ddp()
        if ddp is None or ddp.parameters_to_ignore:
            return []
        return trainable_except(self.model, ddp._module_parameters)

    def _ddp(self) -> DistributedDataParallel | None:
        return next((module for module in self.model.modules() if isinstance(module, DistributedDataParallel)), None)

    def _weight(self, names: tuple[str, ...], tensor: torch.Tensor) -> Weight:
        """Return this rank's part of one tensor. A backend that shards each parameter by itself overrides this."""
        return whole_weight(names, tensor)
