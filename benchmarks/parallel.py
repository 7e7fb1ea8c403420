"""Saves and loads under tensor parallelism, against the same bytes under FSDP."""

import collections
import functools

import transformers

from benchmarks.measure import SMOLLM2_135M, forget, load, peak_memory, save, stall_and_total, warm_trainer
from tests.support import models, parallel

LAYOUTS = {"tp": {"tp_size": 2}, "on-load": {"fsdp_size": 2}}


def make_model(folder):
    """The usual model, with numbers of heads that two ranks can share."""
    models.llama(**SMOLLM2_135M | {"num_attention_heads": 12, "num_key_value_heads": 4}).save_pretrained(folder)


def measure(root, pretrained, layout, rounds):
    """Seconds for each round, and the most memory that a blocking save has added."""
    config = parallel.distributed(**LAYOUTS[layout])
    build = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, pretrained, **config)
    trainer = warm_trainer(root, layout, build, safe={"async_save": True}, save_total_limit=1)
    seconds = collections.defaultdict(list)
    with peak_memory() as peak:
        save(trainer)  # The first saves make plans and buffers, and are not timed.
    save(trainer, background=True)
    for _ in range(rounds):
        seconds["blocking save"].append(save(trainer)["total"])
        seconds["background save"].append(save(trainer, background=True)["total"])
        checkpoint = root / f"checkpoint-{trainer.state.global_step}"
        forget(checkpoint)
        seconds["load"].append(stall_and_total(functools.partial(load, trainer, checkpoint))["total"])
    return seconds, peak[0]
