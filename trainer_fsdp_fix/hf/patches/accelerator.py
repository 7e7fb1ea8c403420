"""Temporary patches to how an `Accelerator` prepares models."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from accelerate import DistributedType
from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers import Trainer

from trainer_fsdp_fix.hf.patches.declaration import Lifetime, Patch, SideEffect, Versions

_SHARDS_EMBEDDINGS_APART = Versions("accelerate", since="1.14.dev0")

PREPARE = Patch(
    "accelerate:Accelerator.prepare",
    reason="Applies the next four patches around each call under FSDP2.",
    lifetime=Lifetime.TRAINING,
)
AUTO_WRAP_POLICY = Patch(
    "accelerate.utils:FullyShardedDataParallelPlugin.auto_wrap_policy",
    reason="`None` for a model that FSDP2 has sharded already. accelerate 1.10 would look for its layer classes, "
    "which FSDP2 has renamed, and fail.",
    lifetime=Lifetime.BLOCK,
)
INPUT_EMBEDDINGS = Patch(
    "transformers:PreTrainedModel.get_input_embeddings",
    reason="Returns `None` if a third module shares the embeddings' weight, as in T5 and BART. accelerate would give "
    "the embeddings an FSDP2 unit of their own, and a weight cannot be in two units. They stay in the root unit.",
    versions=_SHARDS_EMBEDDINGS_APART,
    lifetime=Lifetime.BLOCK,
)
OUTPUT_EMBEDDINGS = Patch(
    "transformers:PreTrainedModel.get_output_embeddings",
    reason="Returns `None` whenever `get_input_embeddings` does.",
    versions=_SHARDS_EMBEDDINGS_APART,
    lifetime=Lifetime.BLOCK,
)
TIE_WEIGHTS = Patch(
    "transformers:PreTrainedModel.tie_weights",
    reason="Puts the two getters back while it runs, since transformers 4.57 ties the weights through them.",
    versions=_SHARDS_EMBEDDINGS_APART,
    lifetime=Lifetime.BLOCK,
)
MODELS = Patch(
    "accelerate:Accelerator._models",
    reason="A separate list for `sharded_copy` and for an evaluation before `train()`, so that the accelerator does "
    "not remember the model. `evaluation_loop` also reads it to decide whether to prepare the model.",
    per_instance=True,
    lifetime=Lifetime.BLOCK,
)
OPTIMIZERS = Patch(
    "accelerate:Accelerator._optimizers",
    reason="A separate list in the same cases, since FSDP2 cannot be prepared without an optimizer.",
    per_instance=True,
    lifetime=Lifetime.BLOCK,
)
DEEPSPEED_ENGINE = Patch(
    "accelerate:Accelerator.deepspeed_engine_wrapped",
    reason="Reset in the same cases under DeepSpeed. accelerate would send every backward pass to the first engine.",
    per_instance=True,
    lifetime=Lifetime.BLOCK,
)
FSDP_PLUGIN = Patch(
    "accelerate.state:AcceleratorState.fsdp_plugin",
    reason="A copy in the same cases under FSDP, since preparing a model fits the plugin's wrap policy to that model.",
    per_instance=True,
    lifetime=Lifetime.BLOCK,
)
MODEL_WRAPPED = Patch(
    "transformers:Trainer.model_wrapped",
    reason="The prepared model during an evaluation before `train()`, and the unprepared one again afterwards.",
    per_instance=True,
    lifetime=Lifetime.BLOCK,
)
PREPARED_MARKS = SideEffect(
    "`forward`, `_original_forward` and `_is_accelerate_prepared` of the model",
    reason="Put back after an evaluation before `train()`. Training would not wrap a model with these marks in DDP.",
    lifetime=Lifetime.BLOCK,
)
DEEPSPEED_CONFIG = SideEffect(
    "The DeepSpeed plugin's config",
    reason="Loses its optimizer and scheduler inside `sharded_copy` under ZeRO-3, to give an engine for inference.",
    lifetime=Lifetime.BLOCK,
)


@contextlib.contextmanager
def forgetting(accelerator: Any) -> Iterator[None]:
    """Make the accelerator forget, when the block ends, whatever was prepared inside it."""
    with contextlib.ExitStack() as patches:
        patches.enter_context(MODELS.replaced([], on=accelerator))
        patches.enter_context(OPTIMIZERS.replaced([], on=accelerator))
        if accelerator.distributed_type == DistributedType.DEEPSPEED:
            patches.enter_context(DEEPSPEED_ENGINE.replaced(None, on=accelerator))
        if accelerator.distributed_type == DistributedType.FSDP:
            plugin = copy.copy(FSDP_PLUGIN.get(on=accelerator.state))
            patches.enter_context(FSDP_PLUGIN.replaced(plugin, on=accelerator.state))
        yield


@contextlib.contextmanager
def unprepared_afterwards(trainer: Trainer) -> Iterator[None]:
    """Undo, when the block ends, the preparation of the model that an evaluation inside it does."""
    marks = ("forward", "_original_forward", "_is_accelerate_prepared")
    attributes = vars(trainer.model)
    before = {name: attributes[name] for name in marks if name in attributes}
    try:
        with forgetting(trainer.accelerator), MODEL_WRAPPED.replaced(trainer.model_wrapped, on=trainer):
            yield
    finally:
        for name in marks:
            attributes.pop(name, None)
        attributes.update(before)


def counting_as_prepared(accelerator: Any, model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """List `model` as the accelerator's only one for a block, so that `evaluation_loop` does not prepare it again."""
    return MODELS.replaced([model], on=accelerator)


@contextlib.contextmanager
def without_deepspeed_optimizer(accelerator: Any) -> Iterator[None]:
    """Take the optimizer and the scheduler out of DeepSpeed's config for a block, then restore the whole config."""
    config = accelerator.state.deepspeed_plugin.deepspeed_config
    before = copy.deepcopy(config)
    config.pop("optimizer", None)
    config.pop("scheduler", None)
    try:
        yield
    finally:
        config.clear()
        config.update(before)


def wrapping_ties_together(accelerator: Any) -> contextlib.AbstractContextManager[None]:
    """For a block, make `accelerator.prepare` keep all modules that share the embeddings' weight in one FSDP2 unit."""
    upstream_prepare = PREPARE.get(on=accelerator)

    def prepare(*items: Any, **options: Any) -> Any:
        if not accelerator.is_fsdp2:
            return upstream_prepare(*items, **options)
        with contextlib.ExitStack() as patches:
            for item in items:
                if isinstance(item, FSDPModule):
                    patches.enter_context(AUTO_WRAP_POLICY.replaced(None, on=accelerator.state.fsdp_plugin))
                elif isinstance(item, nn.Module) and _third_module_shares_embeddings(item):
                    patches.enter_context(_embeddings_hidden(item))
            return upstream_prepare(*items, **options)

    return PREPARE.replaced(prepare, on=accelerator)


def _third_module_shares_embeddings(model: Any) -> bool:
    try:
        embeddings = {model.get_input_embeddings(), model.get_output_embeddings()} - {None}
    except (AttributeError, NotImplementedError):
        return False
    weights = {id(param) for module in embeddings for param in module.parameters(recurse=False)}
    others = set(model.modules()) - embeddings
    return any(id(param) in weights for module in others for param in module.parameters(recurse=False))


@contextlib.contextmanager
def _embeddings_hidden(model: nn.Module) -> Iterator[None]:
    """Make the model report no embeddings for a block, except while its own `tie_weights` runs."""
    get_input, get_output = INPUT_EMBEDDINGS.get(on=model), OUTPUT_EMBEDDINGS.get(on=model)
    upstream_tie_weights = getattr(model, TIE_WEIGHTS.name, None)  # A plain `nn.Module` may have only the getters.

    def tie_weights(*args: Any, **kwargs: Any) -> Any:
        assert upstream_tie_weights is not None
        with INPUT_EMBEDDINGS.replaced(get_input, on=model), OUTPUT_EMBEDDINGS.replaced(get_output, on=model):
            return upstream_tie_weights(*args, **kwargs)

    with contextlib.ExitStack() as patches:
        patches.enter_context(INPUT_EMBEDDINGS.replaced(lambda: None, on=model))
        patches.enter_context(OUTPUT_EMBEDDINGS.replaced(lambda: None, on=model))
        if upstream_tie_weights is not None:
            patches.enter_context(TIE_WEIGHTS.replaced(tie_weights, on=model))
        yield
