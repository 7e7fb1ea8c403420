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
from trainer_fsdp_fix.hf.patches.accelerator import forgetting, without_deepspeed_optimizer, wrapping_ties_together


@contextlib.contextmanager
def sharded_copy(accelerator: Accelerator, model: nn.Module) -> Iterator[nn.Module]:
    """Prepare a copy of a model for evaluation, for the length of a block. Every rank must enter the block.

    Afterwards the model and the accelerator are as they were, so the script can still add parameters or adapters, then
    `prepare` and train. The copy shares the model's memory until it is sharded, so no rank holds the weights twice.

    Args:
        accelerator: Decides how the copy is sharded. It does not remember the copy.
        model: A model that has not been prepared. One that DeepSpeed's `zero.Init` has partitioned is used as it is.

    Yields:
        The prepared copy, in evaluation mode. Under ZeRO-1 and ZeRO-2, as without FSDP or DeepSpeed, its weights are
        whole.
    """
    if not backend_of(model).sharded:
        model = _copy_sharing_memory(model)
    with forgetting(accelerator), _prepared_for_evaluation(accelerator, model) as prepared:
        prepared.eval()
        yield prepared


def _copy_sharing_memory(model: nn.Module) -> nn.Module:
    if any(type(param) is not nn.Parameter for param in model.parameters()):
        return copy.deepcopy(model)  # A subclass of `Parameter` may hold more than its data.
    shared = {id(param): nn.Parameter(param.data, param.requires_grad) for param in model.parameters()}
    return copy.deepcopy(model, memo=shared)


@contextlib.contextmanager
def _prepared_for_evaluation(accelerator: Any, model: nn.Module) -> Iterator[nn.Module]:
    if accelerator.distributed_type == DistributedType.FSDP:
        yield _prepare_with_fsdp(accelerator, model)
    elif accelerator.distributed_type != DistributedType.DEEPSPEED:
        yield accelerator.prepare_model(model, evaluation_mode=True)
    elif accelerator.state.deepspeed_plugin.zero_stage < 3:
        yield _prepare_without_engine(accelerator, model)
    else:
        with without_deepspeed_optimizer(accelerator):
            engine = accelerator.prepare(model)
            try:
                yield engine
            finally:
                release_engine(engine)


def _prepare_with_fsdp(accelerator: Any, model: nn.Module) -> nn.Module:
    if not accelerator.is_fsdp2:
        return accelerator.prepare(model)
    with wrapping_ties_together(accelerator):
        prepared, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters()))  # It insists on an optimizer.
    return prepared


def _prepare_without_engine(accelerator: Any, model: nn.Module) -> nn.Module:
    """Cast, move and broadcast the weights as ZeRO-1 or ZeRO-2 would. They have no engine without an optimizer."""
    dtype = _half_precision(accelerator.state.deepspeed_plugin.deepspeed_config)
    is_whole = not backend_of(model).sharded  # AutoTP may have cut it in an earlier run.
    for param in model.parameters():
        param.data = param.data.to(accelerator.device, dtype if param.is_floating_point() else None)
        if is_whole and accelerator.num_processes > 1:  # After the fallback, only rank 0 may have loaded the weights.
            dist.broadcast(param.data, 0)
    return model.to(accelerator.device)


def _half_precision(deepspeed_config: dict[str, Any]) -> torch.dtype | None:
    for section, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
        if deepspeed_config.get(section, {}).get("enabled") is True:  # It can also be "auto".
            return dtype
    return None
