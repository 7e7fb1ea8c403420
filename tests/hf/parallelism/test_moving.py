"""A checkpoint moves between any two layouts, and the commands and `load_pretrained` read it."""

import json
import random
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

from tests.support import models, parallel
from tests.support.backends import BACKENDS, live_backend, shape_of
from tests.support.commands import cli
from tests.support.device import allow_sharding
from tests.support.faults import flip_a_byte
from tests.support.parallel import llama, moe, on_load, packed, slow, untied
from tests.support.ranks import failure, rank, run
from tests.support.training import assert_close, assert_opens, make_trainer, reference, train, trained
from trainer_fsdp_fix import load_pretrained
from trainer_fsdp_fix.checkpoint.load import reader
from trainer_fsdp_fix.checkpoint.state import per_rank

pytestmark = parallel.MARKS


@pytest.mark.parametrize(
    ("first", "second", "build"),
    [
        ("tp", "tp4", llama),
        ("tp", "single", llama),
        ("single", "fsdp-tp", packed),
        ("tp", "zero2-tp", llama),
        ("ep", "zero3", moe),
        slow("tp", "zero3", llama),
        slow("tp", "fsdp2", packed),
        slow("zero2-tp", "tp", llama),
        slow("zero3-tp", "single", llama),
        slow("zero2-packed-tp", "tp", packed),
        slow("fsdp2", "zero3-tp", llama),
        slow("ep", "fsdp1", moe),
        slow("single", "ep", moe),
        slow("tp", "fsdp-tp-ep", moe),
        slow("fsdp-tp-ep", "single", moe),
        slow("hsdp-tp", "tp4", llama),
    ],
)
def test_a_checkpoint_moves_with_its_optimizer_and_its_place_in_the_data(tmp_path, first, second, build):
    whole = reference(tmp_path / "whole", "single", model=on_load("single", build))
    reference(tmp_path / "parts", first, model=on_load(first, build), stop=3)
    resumed = trained(tmp_path / "parts", second, model=on_load(second, build), resume=True)
    assert_close(resumed, whole, tolerance=1e-4)
    assert not [text for result in resumed for text in result.warnings if "batch" in text]


@pytest.mark.parametrize("other", ["single", slow("tp"), slow("fsdp2")])
def test_momentum_that_is_whole_beside_a_sharded_weight(tmp_path, other):
    """The gradient of an untied embedding is replicated, and SGD's momentum starts as a clone of it."""
    given = {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9})}
    whole = trained(tmp_path / "whole", "tp", model=on_load("tp", untied), given=given)
    resume = str(tmp_path / "whole/checkpoint-3")
    resumed = trained(tmp_path / "parts", other, model=on_load(other, untied), given=given, resume=resume)
    assert_close(resumed, whole, tolerance=0 if other == "tp" else 1e-5)


def test_the_global_batch_follows_the_data_parallel_size(tmp_path):
    """Two ranks take one batch of 4 at a time, as one process does, so the step needs three."""
    whole = reference(tmp_path / "whole", "single", model=on_load("single"))
    reference(tmp_path / "parts", "single", model=on_load("single"), stop=3)

    def job():
        options = {"per_device_train_batch_size": 4, "safe": {"keep_global_batch": True}}
        trainer = make_trainer(tmp_path / "parts", "tp", model=on_load("tp"), **options)
        trainer.train(True)
        return trainer.args.gradient_accumulation_steps, models.logits_of(trainer.model)

    for accumulation, logits in run(job):
        assert accumulation == 3
        torch.testing.assert_close(logits, whole[0].logits, atol=1e-4, rtol=0)


def test_ranks_that_come_to_share_a_batch_get_the_same_random_state(tmp_path):
    def job(backend, **options):
        generator = random.Random(rank())
        result = train(
            tmp_path, backend, model=on_load(backend), before=lambda one: one.register_state("g", generator), **options
        )
        return result.state["random"], generator.random()

    first, second = run(lambda: job("fsdp2", stop=3))
    assert first[0] != second[0] and first[1] != second[1]
    first, second = run(lambda: job("tp", resume=True))
    assert first == second


def test_a_warning_says_whose_state_the_groups_get():
    def source(saved, now):
        return SimpleNamespace(info=SimpleNamespace(ranks_per_batch=saved), ranks_per_batch=now)

    assert "the first group's" in per_rank.describe_loss(source(2, 2))
    assert all("rank 0's" in per_rank.describe_loss(source(*sizes)) for sizes in ((1, 1), (2, 4), (None, 2)))


class Average:
    def __init__(self, trainer):
        self.trainer = trainer

    def state_dict(self):
        return {name: param.detach() for name, param in self.trainer.model.named_parameters()}

    def load_state_dict(self, state):
        raise AssertionError("these are shards of another layout")


@pytest.mark.parametrize("other", ["tp", slow("hsdp")])
def test_registered_shards_are_refused_on_as_many_ranks_in_another_layout(tmp_path, other):
    def job(backend, **options):
        def register(trainer):
            trainer.register_state("average", Average(trainer))

        train(tmp_path, backend, model=on_load(backend), before=register, **options)

    run(lambda: job("fsdp2", stop=3), **shape_of(other))
    assert "ranks, under FSDP2. Resume on that" in failure(lambda: job(other, resume=True), **shape_of(other))


@pytest.mark.parametrize(
    ("layout", "build"), [("tp", moe), slow("fsdp-tp", packed), slow("tp4", llama), slow("fsdp-tp-ep", moe)]
)
def test_load_pretrained_reads_only_a_ranks_share(tmp_path, monkeypatch, layout, build):
    expected = reference(tmp_path, "single", model=on_load("single", build), stop=3)[0].logits
    sizes, read_into, read_into_each = [], reader.read_into, reader.read_into_each
    monkeypatch.setattr(reader, "_SHORTEST_READ", 1)  # The rows of a tiny model are too short to be read in parts.
    monkeypatch.setattr(reader, "read_into", lambda *args: (sizes.append(args[2].nbytes), read_into(*args)))
    monkeypatch.setattr(
        reader,
        "read_into_each",
        lambda path, parts: (sizes.extend(part.nbytes for _, part in parts), read_into_each(path, parts)),
    )

    def job():
        allow_sharding()
        model = on_load(layout, build)()
        assert live_backend(model) == BACKENDS[layout].live
        load_pretrained(model, tmp_path / "checkpoint-3")
        share = sum((one.to_local() if isinstance(one, DTensor) else one).nbytes for one in model.parameters())
        return models.logits_of(model), sum(sizes), share

    for logits, read, share in run(job, **shape_of(layout)):
        torch.testing.assert_close(logits, expected)
        assert read == share


def test_inspect_verify_and_export(tmp_path):
    logits = reference(tmp_path / "run", "tp", model=on_load("tp"), stop=3)[0].logits
    checkpoint = tmp_path / "run/checkpoint-3"
    assert "TP" in cli("inspect", checkpoint)
    cli("verify", checkpoint)
    cli("export", checkpoint, tmp_path / "model")
    assert_opens(tmp_path / "model", logits)
    assert "distributed_config" not in json.loads((tmp_path / "model/config.json").read_text())
    cli("export", checkpoint, tmp_path / "stock/checkpoint-3", "--resumable")
    resumed = trained(tmp_path / "stock", "single", model=on_load("single"), resume=True)
    assert_close(resumed, reference(tmp_path / "whole", "single", model=on_load("single")), tolerance=1e-4)
    flip_a_byte(checkpoint / "optimizer/rank-00001.safetensors")
    assert "rank-00001" in cli("verify", checkpoint, status=1)


def test_transformers_shards_a_checkpoint_anew(tmp_path):
    logits = reference(tmp_path, "ep", model=on_load("ep", moe), stop=3)[0].logits

    def job():
        config = parallel.distributed(tp_size=2)
        return models.logits_of(AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-3", **config))

    torch.testing.assert_close(run(job)[0], logits)
