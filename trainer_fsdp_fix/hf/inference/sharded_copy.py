"""`sharded_copy`: evaluate a model on all ranks before training, and leave it unwrapped and free to be changed."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType
from torch import nn

from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.backends.zero import release_engine
from trainer_fsdp_fix.hf.patches.accelerator import (
    forgetting,
    wrapping_ties_together,
)


@contextlib.contextmanager
def sharded_copy(accelerator: Accelerator, model: nn.Module) -> Iterator[nn.Module]:
    """A copy of an unprepared model, prepared for evaluation. Every rank must enter the block.

    Afterwards the model and the accelerator are as they were: add parameters or adapters, then `prepare` and train.
    The copy shares the model's memory until it is sharded, so no rank holds the weights twice.
    """
    if not backend_of(model).sharded:  # What zero.Init has partitioned stays so, and needs no copy.
        shared = {id(param): nn.Parameter(param.data, param.requires_grad) for param in model.parameters()}
        plain = all(type(param) is nn.Parameter for param in model.parameters())
        model = copy.deepcopy(model, shared if plain else {})
    with forgetting(accelerator), contextlib.ExitStack() as undo:
        prepared: Any
        if accelerator.distributed_type == DistributedType.DEEPSPEED:
            prepared = _for_deepspeed(accelerator, model, undo)
        elif accelerator.distributed_type != DistributedType.FSDP:
            prepared = accelerator.prepare_model(model, evaluation_mode=True)
        elif accelerator.is_fsdp2:  # accelerate insists on an optimizer.
            with wrapping_ties_together(accelerator):
                prepared = accelerator.prepare(model, torch.optim.SGD(model.parameters()))[0]
        else:
            prepared = accelerator.prepare(model)
        prepared.eval()
        yield prepared


def _for_deepspeed(accelerator: Any, model: nn.Module, undo: contextlib.ExitStack) -> nn.Module:
    plugin = accelerator.state.deepspeed_plugin
    config, before = plugin.deepspeed_config, copy.deepcopy(plugin.deepspeed_config)
    if plugin.zero_stage < 3:  # These stages keep whole weights, and have no engine without an optimizer.
        halves = [
            dtype
            for name, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16))
            if config.get(name, {}).get("enabled") is True
        ]
        for param in model.parameters():
            param.data = param.data.to(accelerator.device, halves[0] if halves and param.is_floating_point() else None)
            if accelerator.num_processes > 1:  # As an engine would: after the fallback, only rank 0 may have weights.
                dist.broadcast(param.data, 0)
        return model.to(accelerator.device)
    undo.callback(config.update, before)
    undo.callback(config.clear)
    for section in ("optimizer", "scheduler"):
        config.pop(section, None)
    engine = accelerator.prepare(model)
    undo.callback(release_engine, engine)
    return engine
