"""One process, or DDP: every rank holds whole tensors."""

import torch
from torch import nn

from trainer_fsdp_fix.backends.base import (
    Backend,
    BackendKind,
    OptimizerParam,
    Weight,
    optimizer_param_of,
    whole_weight,
)
from trainer_fsdp_fix.backends.modules import group_ties, named_tensors


class ReplicatedBackend(Backend):
    sharded = False

    @property
    def kind(self) -> BackendKind:
        replicated = any(isinstance(module, nn.parallel.DistributedDataParallel) for module in self.model.modules())
        return BackendKind.DDP if replicated else BackendKind.UNSHARDED

    def unsynchronised(self) -> list[str]:
        wrapper = next((m for m in self.model.modules() if isinstance(m, nn.parallel.DistributedDataParallel)), None)
        if wrapper is None or wrapper.parameters_to_ignore:
            return []
        known = set(map(id, wrapper._module_parameters))
        return [names[0] for names, tensor in self._tensors() if tensor.requires_grad and id(tensor) not in known]

    def weights(self) -> list[Weight]:
        return [self._weight(names, tensor) for names, tensor in self._tensors()]

    def optimizer_params(self) -> list[OptimizerParam]:
        return [optimizer_param_of(tensor, self._weight(names, tensor)) for names, tensor in self._tensors()]

    def _tensors(self) -> list[tuple[tuple[str, ...], torch.Tensor]]:
        return group_ties((name, tensor) for name, _, _, tensor in named_tensors(self.model))

    def _weight(self, names: tuple[str, ...], tensor: torch.Tensor) -> Weight:
        return whole_weight(names, tensor)
