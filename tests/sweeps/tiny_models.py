"""Builds a tiny model of any architecture in transformers' Auto mappings, with inputs for a forward pass."""

import copy
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers import PretrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from tests.sweeps.tiny_configs import RECIPES, shrink

MAPPINGS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "speech": modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "vision-language": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
MAX_ELEMENTS = 30_000_000
TOKENS = torch.arange(4, 20).view(2, 8)


class CannotBuildError(Exception):
    """No recipe gives a tiny model of this architecture."""


@dataclass
class Tiny:
    """An architecture with a config that fits it. `inputs` is `None` if no generic input gets through the model."""

    kind: type[PreTrainedModel]
    config: PretrainedConfig
    inputs: dict[str, Any] | None = None

    def blank(self) -> PreTrainedModel:
        with torch.device("meta"):
            return self.kind(copy.deepcopy(self.config))

    def build(self, seed: int = 0) -> PreTrainedModel:
        torch.manual_seed(0)
        return randomise(self.kind(copy.deepcopy(self.config)).float().eval(), seed)

    def output_of(self, model: torch.nn.Module) -> torch.Tensor | None:
        if self.inputs is None:
            return None
        torch.manual_seed(0)  # Some models draw random numbers in evaluation too.
        model.eval()
        with torch.no_grad():
            return logits_in(model(**self.inputs))


def architectures() -> dict[str, str]:
    """The name of each model class, and the first mapping that has it."""
    found: dict[str, str] = {}
    for family, mapping in MAPPINGS.items():
        for names in mapping.values():
            for name in [names] if isinstance(names, str) else names:
                found.setdefault(name, family)
    return dict(sorted(found.items()))


def randomise(model: PreTrainedModel, seed: int) -> PreTrainedModel:
    """Give every saved tensor values of its own: zeros and ones would hide a mix-up, or a whole branch."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and name not in (model._keys_to_ignore_on_save or ()):
            noise = torch.rand(tensor.shape, generator=generator)
            tensor.add_((noise - 0.5 if tensor.dim() > 1 else noise) / 10)  # Variances must stay positive.
    return model


def logits_in(output: Any) -> torch.Tensor:
    return output["logits"] if "logits" in output else output[0]


def tiny(name: str) -> Tiny:
    """Take the first recipe whose model runs a forward pass or, failing that, the first whose model can be built."""
    try:
        kind = getattr(transformers, name)
        default = kind.config_class()
    except Exception as error:
        raise CannotBuildError(f"no default config: {brief(error)}") from error
    if architectures()[name] == "causal" and getattr(default, "is_decoder", None) is False:
        default.is_decoder = True
    built, errors = None, []
    for recipe in RECIPES:
        try:
            candidate = Tiny(kind, shrink(copy.deepcopy(default), recipe))
            blank = candidate.blank()
            if (size := sum(tensor.numel() for tensor in (*blank.parameters(), *blank.buffers()))) > MAX_ELEMENTS:
                raise CannotBuildError(f"{size:,} elements are left")
            model = candidate.build()
        except Exception as error:
            errors.append(error)
            continue
        for inputs in _possible_inputs(model):
            attempt = Tiny(kind, candidate.config, inputs)
            try:
                if not attempt.output_of(model).isnan().any():
                    return attempt
            except Exception as error:
                errors.append(error)
        built = built or candidate
    if built is None:
        raise CannotBuildError(brief(errors[0])) from errors[0]
    return built


def brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]


def _possible_inputs(model: PreTrainedModel) -> Iterator[dict[str, Any]]:
    """Text alone, then text with an image or with audio."""
    config, accepted = model.config, inspect.signature(model.forward).parameters
    common: dict[str, Any] = {}
    if "use_cache" in accepted:
        common["use_cache"] = False
    if "decoder_input_ids" in accepted:
        common["decoder_input_ids"] = TOKENS
    if "qformer_input_ids" in accepted:
        common["qformer_input_ids"] = TOKENS
    text = common | {"input_ids": TOKENS} if "input_ids" in accepted else common
    generator = torch.Generator().manual_seed(0)
    yield text
    if codebooks := getattr(config, "num_codebooks", None):
        yield text | {"input_ids": TOKENS.repeat(codebooks, 1)}
    if "pixel_values" in accepted:
        size = getattr(getattr(config, "vision_config", config), "image_size", None) or 32
        sides = (size, size) if isinstance(size, int) else size
        yield text | {"pixel_values": torch.randn(2, 3, *sides, generator=generator)}
    if "input_values" in accepted:
        yield text | {"input_values": torch.randn(2, 4000, generator=generator)}
    if "input_features" in accepted:
        bins = getattr(getattr(config, "encoder_config", config), "num_mel_bins", 80)
        frames = 2 * getattr(config, "max_source_positions", 20)
        for shape in ((bins, frames), (40, bins), (40, 2 * bins)):
            yield common | {"input_features": torch.randn(2, *shape, generator=generator)}
