"""The estimate of `plan`, against what a training step allocates on a GPU."""

import os

import torch

from tests.support import models
from tests.support.training import At, make_trainer
from trainer_fsdp_fix import bundled_config
from trainer_fsdp_fix.tools.plan import Batch, Hardware, Recipe, Strategy, Workload, measure, step_memory

LLAMA_440M = {"vocab_size": 32000, "hidden_size": 1536, "intermediate_size": 4096, "num_hidden_layers": 12}
LLAMA_440M |= {"num_attention_heads": 12, "tie_word_embeddings": False, "use_cache": False}
BATCH = Batch(size=2, sequence_length=2048)
# Each as (backend, accumulation, activation checkpointing).
CASES = [
    ("ddp", 1, False),
    ("fsdp2", 1, False),
    ("fsdp2", 1, True),
    ("fsdp2", 2, True),
    ("fsdp1", 1, True),
    ("zero2", 1, True),
    ("zero3", 1, True),
]


def step_peak(root, backend, accumulation, checkpointing):
    """Bytes at the peak of the second step, in mixed precision."""
    ranks, row = int(os.environ["WORLD_SIZE"]), list(range(BATCH.sequence_length))
    options = {"deepspeed": bundled_config(backend)} if backend.startswith("zero") else {}
    trainer = make_trainer(
        root,
        backend,
        model=lambda: _built_on("cuda").cpu(),
        data=lambda: [{"input_ids": row, "labels": row}] * (2 * accumulation * BATCH.size * ranks),
        given={"callbacks": [At(1, lambda _: torch.cuda.reset_peak_memory_stats())]},
        bf16=True,
        max_steps=2,
        save_strategy="no",
        per_device_train_batch_size=BATCH.size,
        gradient_accumulation_steps=accumulation,
        gradient_checkpointing=checkpointing,
        **options,
    )
    trainer.train()
    gpu = torch.cuda.get_device_properties(trainer.args.device)
    estimate = step_memory(
        measure(_built_on("meta")),
        Workload.FULL_TUNING,
        Strategy.FSDP if backend.startswith("fsdp") else Strategy(backend),
        Recipe(BATCH, accumulation=accumulation, activation_checkpointing=checkpointing),
        Hardware((gpu.name,), gpu.total_memory, host_memory=1 << 40, ranks=ranks, ranks_per_node=ranks),
    )
    return {"measured": torch.cuda.max_memory_allocated(), "estimated": estimate.peak}


def _built_on(device):
    with torch.device(device):
        return models.llama(**LLAMA_440M)
