"""What the fallback reads from a trainer's arguments and model."""

import pytest
import torch
from accelerate import FullyShardedDataParallelPlugin
from torch import nn
from transformers import Adafactor, Trainer, TrainerCallback, TrainingArguments

from tests.support import models
from tests.support.ranks import run
from trainer_fsdp_fix.hf.fallback.memory_estimate import Hardware, Setup
from trainer_fsdp_fix.hf.fallback.run_description import Construction, describe_run

pytestmark = pytest.mark.core


def described(model=models.llama, fsdp=(), given=(), cls=Trainer, **arguments):
    plugin = FullyShardedDataParallelPlugin(**{"fsdp_version": 2, **dict(fsdp)})
    args = TrainingArguments("unused", use_cpu=True, report_to=[], **arguments)
    return describe_run(
        model(), args, plugin, Construction(cls, dict(given)), Hardware((), 0, 0, ranks=8, ranks_per_node=4)
    )


def describe_each(cases):
    """In a process of its own, because accelerate keeps what it is told in global state."""
    return run(lambda: [described(**case) for case in cases], 1)[0]


class ReadsGradients(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, **kwargs):
        pass


def quantized():
    model = models.llama()
    model.is_quantized = True  # As `from_pretrained` leaves it.
    return model


def test_the_settings_that_decide_memory():
    version_1 = {"fsdp_version": 1, "sync_module_states": False}
    cases = [
        ({}, {}),
        ({"model": lambda: models.llama().bfloat16()}, {"compute_bytes": 2, "master_bytes": 2}),
        ({"optim": "adamw_8bit"}, {"low_bit_optimizer": True}),
        ({"fsdp": {"reshard_after_forward": False}}, {"fsdp_reshards": False}),
        ({"fsdp": {"cpu_offload": True}}, {"fsdp_offloads": True}),
        ({"fsdp": version_1 | {"cpu_offload": True}}, {"fsdp_offloads": True}),
        ({"fsdp": version_1 | {"sharding_strategy": "HYBRID_SHARD"}}, {"fsdp_shards": 4}),
        ({"fsdp": version_1 | {"sharding_strategy": "NO_SHARD"}}, {"fsdp_shards": 1}),
        ({"fsdp": version_1 | {"sharding_strategy": "SHARD_GRAD_OP"}}, {"fsdp_reshards": False}),
        ({"fsdp": version_1, "gradient_accumulation_steps": 2}, {"accumulates": True, "sync_each_batch": False}),
        (
            {"accelerator_config": {"gradient_accumulation_kwargs": {"num_steps": 2, "sync_each_batch": True}}},
            {"accumulates": True, "sync_each_batch": True},
        ),
    ]
    for found, (_, changes) in zip(describe_each([case for case, _ in cases]), cases, strict=True):
        usual = {"compute_bytes": 4, "fsdp_shards": 8, "sync_each_batch": found.setup.sync_each_batch}
        assert (found.setup, found.conflicts) == (Setup(**usual | changes), ())


@pytest.mark.parametrize(
    ("setting", "named"),
    [("tp_size", "tensor parallelism"), ("cp_size", "context parallelism"), ("dp_replicate_size", "dp_replicate_size")],
)
def test_no_parallelism_setting_is_dropped(monkeypatch, setting, named):
    monkeypatch.setenv(f"PARALLELISM_CONFIG_{setting.upper()}", "2")
    (found,) = describe_each([{}])
    assert named in (found.obstacle or next(one.reason for one in found.conflicts if one.is_fatal))


def test_features_that_zero_would_break():
    cases = {
        "auto_find_batch_size": {"auto_find_batch_size": True},
        "optimizer adafactor": {"optim": "adafactor"},
        "optimizer schedule_free_adamw": {"optim": "schedule_free_adamw"},
        "optimizer Adafactor": {"given": {"optimizer_cls_and_kwargs": (Adafactor, {})}},
        "`optimizers`": {"given": {"optimizers": (torch.optim.SGD(nn.Linear(1, 1).parameters()), None)}},
        "ReadsGradients": {"given": {"callbacks": [TrainerCallback(), ReadsGradients]}},
        "bf16_full_eval": {"bf16_full_eval": True},
        "ignored_modules": {"fsdp": {"ignored_modules": "lm_head"}},
        "Plain has activation checkpointing": {"model": models.Plain, "fsdp": {"activation_checkpointing": True}},
        "Axolotl": {"cls": type("Own", (type("Base", (Trainer,), {"__module__": "axolotl.core.trainers"}),), {})},
        "quantized": {"model": quantized},
        "experts": {"model": lambda: nn.ModuleDict({"experts": nn.ModuleList([nn.Linear(1, 1)])})},
    }
    for found, words in zip(describe_each(cases.values()), cases, strict=True):
        (conflict,) = found.conflicts
        assert words in conflict.reason
