"""Puts a PEFT adapter on a sharded model, for use with `sharded_inference`.

PEFT cannot load an adapter onto shards. It is given a copy of the model that has real values only where an adapter may
change them, and the shards take the place of the other weights afterwards.
"""

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.backends.modules import distinct_tensors
from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.hf.weights.adapter_files import HARMLESS_INITIALISATIONS
from trainer_fsdp_fix.hf.weights.live_model import LiveModel
from trainer_fsdp_fix.messages import listing

_REMEDY = "Merge the adapter with PEFT's merge_and_unload and evaluate the result, or leave out --fsdp_safe."


def adapter_config(adapter: str, revision: str | None) -> Any:
    """Return an adapter's config. Raises if PEFT would compute on the base model's weights to load it."""
    from peft import PeftConfig

    config: Any = PeftConfig.from_pretrained(adapter, revision=revision)
    if (initialisation := getattr(config, "init_lora_weights", True)) not in HARMLESS_INITIALISATIONS:
        raise UnsupportedSetupError(
            f"{adapter} has init_lora_weights={initialisation!r}, so loading it changes the base model's weights, "
            f"which are sharded. {_REMEDY}"
        )
    if config.is_prompt_learning:
        raise UnsupportedSetupError(
            f"{adapter} is a {config.peft_type.value} adapter, whose prompt PEFT reads outside a forward pass, where "
            "it is not gathered. Leave out --fsdp_safe."
        )
    return config


def with_adapter(model: Any, adapter: str, config: Any, *, revision: str | None, vocabulary: int) -> nn.Module:
    """Return a `PeftModel` on the shards of `model`, which FSDP2 has sharded. Every rank must call it.

    The embeddings are first resized to `vocabulary`. The result has no FSDP units, so it runs only inside
    `sharded_inference`.
    """
    from peft import PeftModel

    live, shards = LiveModel(backend_of(model)), dict(model.named_parameters())
    embeddings = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    changeable = {id(param) for module in embeddings for param in module.parameters()}
    values = {weight.name: weight.data for weight in live.weights if weight.is_buffer}
    absent = {name for name, shard in shards.items() if shard.ndim > 1 and id(shard) not in changeable}
    for name, shard in shards.items():
        values[name] = _stand_in(shard) if name in absent else shard.detach().full_tensor().cpu()
    copy: Any
    copy, tensors = live.unwrapped(values=values)
    if copy.config.get_text_config().vocab_size != vocabulary:
        copy.resize_token_embeddings(vocabulary)
    adapted = PeftModel.from_pretrained(copy, adapter, config=config, revision=revision, torch_device="cpu")
    _shard(adapted, {tensors[name]: shards[name] for name in absent}, next(iter(shards.values())).device_mesh)
    return adapted.to(live.backend.compute_device()).requires_grad_(False)


def _stand_in(shard: DTensor) -> torch.Tensor:
    """Return a tensor that takes no memory. It cannot be written to, and what is computed from it is NaN."""
    return torch.full((), torch.nan, dtype=shard.dtype).expand(shard.shape)


def _shard(model: nn.Module, shards: dict[torch.Tensor, nn.Parameter], mesh: Any) -> None:
    """Replace each stand-in by its entry in `shards`, and shard all other parameters. Every rank must call it."""
    tensors = distinct_tensors(model)
    if derived := [names[0] for names, tensor in tensors if _is_derived(tensor, is_stand_in=tensor in shards)]:
        raise UnsupportedSetupError(
            f"PEFT computes {listing(derived, 3)} from the base model's weights, which are sharded. {_REMEDY}"
        )
    for names, tensor in tensors:
        if not isinstance(tensor, nn.Parameter) or tensor.ndim == 0:
            continue
        shard = shards.get(tensor)
        if shard is None:
            shard = nn.Parameter(distribute_tensor(tensor.detach(), mesh, [Shard(0)]), requires_grad=False)
        for name in names:
            path, _, attribute = name.rpartition(".")
            model.get_submodule(path).register_parameter(attribute, shard)


def _is_derived(tensor: torch.Tensor, *, is_stand_in: bool) -> bool:
    """Return whether PEFT has given a stand-in other data, or has made a tensor from one."""
    return any(tensor.stride()) if is_stand_in else bool(tensor.isnan().any())
