"""Tiny models and data. Sizes are odd, so that shards are uneven."""

import datasets
import peft
import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed

from tests.support import preload  # noqa: F401

VOCABULARY, LENGTH = 37, 8
PROBE = torch.arange(2 * LENGTH).view(2, LENGTH) % VOCABULARY
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 12, "intermediate_size": 19, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "bos_token_id": None, "eos_token_id": None}


def llama(dropout=0.0, **changes):
    return LlamaForCausalLM(
        LlamaConfig(**SIZES | {"tie_word_embeddings": True, "attention_dropout": dropout} | changes)
    )


def mixtral():
    sizes = SIZES | {"intermediate_size": 20}  # Fused experts need rows of a multiple of 16 bytes.
    return transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**sizes, num_key_value_heads=2, num_local_experts=3)
    )


def neox():
    return transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**SIZES | {"hidden_size": 16}))


def column_major(**changes):
    """A Llama whose matrices lie transposed in memory."""
    model = llama(**changes)
    for param in model.parameters():
        param.data = param.data.t().contiguous().t()
    return model


class ConvNextForImageClassification(transformers.ConvNextForImageClassification):
    """Draws its image from the tokens, so that it takes the same data as the language models."""

    def forward(self, input_ids, labels=None):
        image = (input_ids[:, None, :, None] * torch.arange(1.0, 25, device=input_ids.device).view(3, 1, LENGTH)).sin()
        return super().forward(pixel_values=image, labels=None if labels is None else labels[:, 0] % 5)


def convnext(memory_format=torch.channels_last):
    sizes = {"num_stages": 2, "hidden_sizes": [3, 5], "depths": [1, 1], "patch_size": 2, "num_labels": 5}
    config = transformers.ConvNextConfig(**sizes, layer_scale_init_value=1.0, initializer_range=0.3)
    return ConvNextForImageClassification(config).to(memory_format=memory_format)


def lora_config(**changes):
    return peft.LoraConfig(**{"r": 3, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | changes)


def lora(**changes):
    return peft.get_peft_model(llama(), lora_config(**changes))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(7, 7), nn.BatchNorm1d(7)
        self.gain = nn.Parameter(torch.ones(1))  # Smaller than the number of ranks.

    def forward(self, hidden):
        return hidden + self.gain * self.norm(self.linear(hidden)).tanh()


class Plain(nn.Module):
    """No transformers model: tied weights, batch-norm buffers and a parameter that never gets a gradient."""

    _no_split_modules = ("Block",)

    def __init__(self, unused=False):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(VOCABULARY, 7), nn.Sequential(Block(), Block())
        self.head = nn.Linear(7, VOCABULARY)
        self.head.weight = self.embed.weight
        self.spare = nn.Linear(3, 3) if unused else None

    def forward(self, input_ids, labels=None):
        logits = self.head(self.blocks(self.embed(input_ids).flatten(0, 1)))
        loss = nn.functional.cross_entropy(logits, input_ids.roll(-1, 1).flatten())
        return {"loss": loss, "logits": logits.view(*input_ids.shape, -1)}


def tokenizer(**special):
    words = Tokenizer(WordLevel({f"t{index}": index for index in range(VOCABULARY)}, unk_token="t0"))
    words.pre_tokenizer = Whitespace()
    names = ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="t0", model_input_names=names, **special)


def rows(count=48, seed=1):
    tokens = torch.randint(VOCABULARY, (count, LENGTH), generator=torch.Generator().manual_seed(seed)).tolist()
    return [{"input_ids": row, "labels": row} for row in tokens]


def table(count=48):
    return datasets.Dataset.from_list(rows(count))


def stream(count=48):
    return table(count).to_iterable_dataset(num_shards=2).shuffle(seed=3, buffer_size=7)


def noisy_collator(features):
    """Draws from the global generator, as masking and augmentation do."""
    batch = transformers.default_data_collator(features)
    batch["input_ids"] = batch["input_ids"].masked_fill(torch.rand(batch["input_ids"].shape) < 0.2, 0)
    return batch


def logits_of(model):
    was_training = model.training
    model.eval()
    with torch.no_grad():
        logits = model(input_ids=PROBE.to(next(model.parameters()).device))["logits"].float().cpu()
    model.train(was_training)
    return logits


def add_lora(model):
    set_seed(1)
    return peft.get_peft_model(model, lora_config())
