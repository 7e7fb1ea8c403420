"""Temporary patches to how an `Accelerator` prepares models."""

import contextlib
import copy
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers import Trainer

from trainer_fsdp_fix.hf.patches.scoped import replaced


@contextlib.contextmanager
def forgetting(accelerator: Any) -> Iterator[None]:
    """What is prepared inside the block leaves no trace on the accelerator."""
    with contextlib.ExitStack() as patches:
        for name in ("_models", "_optimizers"):
            patches.enter_context(replaced(accelerator, name, []))
        patches.enter_context(replaced(accelerator, "deepspeed_engine_wrapped", None))
        if plugin := getattr(accelerator.state, "fsdp_plugin", None):
            patches.enter_context(replaced(accelerator.state, "fsdp_plugin", copy.copy(plugin)))
        yield


@contextlib.contextmanager
def unprepared_afterwards(trainer: Trainer) -> Iterator[None]:
    """An evaluation marks the model as prepared, and a later `train()` would then never wrap it in DDP."""
    marks, attributes = ("forward", "_original_forward", "_is_accelerate_prepared"), vars(trainer.model)
    before = {name: attributes[name] for name in marks if name in attributes}
    try:
        with forgetting(trainer.accelerator), replaced(trainer, "model_wrapped", trainer.model_wrapped):
            yield
    finally:
        for name in marks:
            attributes.pop(name, None)
        attributes.update(before)


def counting_as_prepared(accelerator: Any, model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """`evaluation_loop` prepares the model if the accelerator knows none."""
    return replaced(accelerator, "_models", [model])


def wrapping_ties_together(accelerator: Any) -> contextlib.AbstractContextManager[None]:
    """accelerate gives the input and output embeddings an FSDP2 unit, which fails if a third module shares the weight.

    T5 and BART have such modules. For them, the embeddings are hidden meanwhile, and so stay with the root.
    """
    upstream_prepare = accelerator.prepare

    def prepare(*items: Any, **options: Any) -> Any:
        with contextlib.ExitStack() as patches:
            for model in items if accelerator.is_fsdp2 else ():
                if isinstance(model, FSDPModule):  # accelerate 1.10 would look for classes that FSDP2 has renamed.
                    patches.enter_context(replaced(accelerator.state.fsdp_plugin, "auto_wrap_policy", None))
                elif isinstance(model, nn.Module) and _has_wider_tie(model):
                    for getter in ("get_input_embeddings", "get_output_embeddings"):
                        patches.enter_context(replaced(model, getter, _hidden_from_accelerate(getattr(model, getter))))
            return upstream_prepare(*items, **options)

    return replaced(accelerator, "prepare", prepare)


def _has_wider_tie(model: Any) -> bool:
    try:
        ends = {model.get_input_embeddings(), model.get_output_embeddings()} - {None}
    except (AttributeError, NotImplementedError):
        return False
    weights = {id(param) for end in ends for param in end.parameters(recurse=False)}
    return any(
        id(param) in weights for module in set(model.modules()) - ends for param in module.parameters(recurse=False)
    )


def _hidden_from_accelerate(getter: Any) -> Any:
    """transformers 4.57 calls the same methods to tie the weights, and must still get an answer."""
    return lambda: None if sys._getframe(1).f_globals["__name__"].startswith("accelerate.") else getter()
