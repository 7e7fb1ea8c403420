"""The comparison of our shards with what the backend gathers: what it catches, and that it leaves no trace."""

import dataclasses
import weakref

import deepspeed
import pytest
import torch
from accelerate import Accelerator
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from transformers import AutoModelForCausalLM

from tests.support import models
from tests.support.backends import BACKENDS, accelerator_options, live_backend, zero_config
from tests.support.device import DEVICE, allow_sharding, join_ranks
from tests.support.layout_faults import ignore_strides, trust_deepspeeds_table
from tests.support.loops import Loop, resumed
from tests.support.ranks import failure, rank, run
from tests.support.training import CrashAfter, assert_opens, assert_same, make_trainer, names_in, train, trained
from trainer_fsdp_fix import (
    UnsupportedSetupError,
    load_pretrained,
    load_state,
    save_state,
)
from trainer_fsdp_fix.backends import dtensor, fsdp1, optimizer, zero_buffers
from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.checkpoint.layout_check import check_layout
from trainer_fsdp_fix.distributed.registry import job_ranks

pytestmark = pytest.mark.training

ROUND_ROBIN = {"deepspeed": zero_config("zero2", round_robin_gradients=True)}


def zeroed(build):
    """Every weight is the same, so no comparison of values could tell one from another."""
    return lambda: build().apply(lambda module: [param.data.zero_() for param in module.parameters(recurse=False)])


def swap_ranks_in_fsdp2(monkeypatch):
    cuts_in = dtensor._cuts_in
    monkeypatch.setattr(dtensor, "_cuts_in", lambda *at: [cut._replace(index=1 - cut.index) for cut in cuts_in(*at)])


def reverse_zero_3(monkeypatch):
    segments = zero_buffers.stage_3_segments
    monkeypatch.setattr(
        zero_buffers,
        "stage_3_segments",
        lambda group, names: segments(group._replace(params=group.params[::-1]), names),
    )


def misplace_slots(monkeypatch):
    """The weights are right, and only the optimizer's state is cut at the wrong place."""
    part = optimizer._part
    monkeypatch.setattr(optimizer, "_part", lambda data, segment: part(data, segment._replace(offset=0)))


def overlook_a_unit(monkeypatch):
    units = fsdp1.FSDP1Backend.gathered_units
    monkeypatch.setattr(fsdp1.FSDP1Backend, "gathered_units", lambda backend: list(units(backend))[:-1])


EVEN = {"vocab_size": 38, "intermediate_size": 20}


@pytest.mark.parametrize(
    ("fault", "backend", "options", "named"),
    [
        (trust_deepspeeds_table, "zero2", ROUND_ROBIN, "model.layers.0.self_attn.q_proj.weight"),
        (trust_deepspeeds_table, "zero2", ROUND_ROBIN | {"model": zeroed(models.llama), "bf16": True}, "q_proj.weight"),
        (ignore_strides, "fsdp1", {"model": models.convnext}, "convnext.embeddings.patch_embeddings.weight"),
        (ignore_strides, "fsdp1-flat", {"model": zeroed(models.column_major), "bf16": True}, "embed_tokens.weight"),
        (swap_ranks_in_fsdp2, "fsdp2", {"model": zeroed(lambda: models.llama(**EVEN))}, "model.norm.weight"),
        (reverse_zero_3, "zero3", {"model": zeroed(models.llama)}, "model.embed_tokens.weight"),
        (overlook_a_unit, "fsdp1", {}, "keep model.layers.1."),
        (misplace_slots, "fsdp1-flat", {}, "keep the optimizer state of model."),
        (misplace_slots, "zero2", {}, "keep the optimizer state of model.layers.0"),
    ],
    ids=lambda value: getattr(value, "__name__", value if isinstance(value, str) else ""),
)
def test_a_wrong_layout_is_refused_before_step_1(tmp_path, monkeypatch, fault, backend, options, named):
    fault(monkeypatch)
    error = failure(lambda: train(tmp_path, backend, given={"callbacks": [CrashAfter(0)]}, **options))
    assert error.startswith("UnsupportedSetupError")
    assert named in error
    assert "check_layout=False" in error
    assert names_in(tmp_path) == []


def test_the_setting_turns_it_off(tmp_path, monkeypatch):
    ignore_strides(monkeypatch)
    monkeypatch.setenv("FSDP_SAFE_CHECK_LAYOUT", "false")
    logits = trained(tmp_path, "fsdp1", model=models.column_major, stop=3)[0].logits
    with pytest.raises(AssertionError, match="not close"):
        assert_opens(tmp_path / "checkpoint-3", logits)


def test_custom_loops_and_load_pretrained_are_checked_and_keep_their_weights(tmp_path, monkeypatch):
    run(lambda: save_state(Loop("ddp", [models.llama]).accelerator, tmp_path / "saved") and None)
    ignore_strides(monkeypatch)

    def job():
        loop = Loop("fsdp1", [models.column_major])
        loop.epoch()
        model = loop.parts[0][0]
        before = models.logits_of(model)
        for call in (
            lambda: save_state(loop.accelerator, tmp_path / "new"),
            lambda: load_state(loop.accelerator, tmp_path / "saved"),
            lambda: load_pretrained(model, tmp_path / "saved"),
        ):
            assert torch.equal(models.logits_of(model), before)
            with pytest.raises(UnsupportedSetupError, match="embed_tokens"):
                call()

    run(job)
    assert names_in(tmp_path) == ["saved"]


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("fsdp1", {"bf16": True}),
        pytest.param("fsdp2", {"bf16": True}, marks=pytest.mark.core),
        ("zero2_offload", {"bf16": True}),
        ("zero3", {"model": lambda: models.lora(lora_dropout=0.3)}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_training_is_the_same_with_and_without_it(tmp_path, backend, options):
    def job(check):
        return train(tmp_path / str(check), backend, stop=3, safe={"check_layout": check}, **options)

    assert_same(run(lambda: job(True)), run(lambda: job(False)), resumed_at=0)


@pytest.mark.parametrize("backend", ["fsdp1", "fsdp2", "zero3"])
def test_it_holds_one_unit_at_a_time_and_draws_no_random_number(tmp_path, backend):
    def job():
        trainer = make_trainer(tmp_path, backend, max_steps=1, save_strategy="no")
        trainer.train()
        view, sizes, earlier = backend_of(trainer.model_wrapped), [], []

        def is_whole(param):
            return param.numel() > 20 and not isinstance(param, DTensor) and param.ndim > 1

        def watched(units):
            for unit in units:
                assert backend != "fsdp1" or all(tensor() is None for tensor in earlier)
                yield _Watched(unit, see)

        def see(gathered):
            sizes.append(sum(p.numel() for p in {*gathered.values(), *filter(is_whole, trainer.model.parameters())}))
            earlier.extend(map(weakref.ref, gathered.values()))

        units = view.gathered_units
        view.gathered_units = lambda: watched(units())
        before = torch.get_rng_state()
        check_layout(view, job_ranks(30))
        assert torch.equal(torch.get_rng_state(), before)
        return max(sizes), sum(sizes)

    model = models.llama()
    largest, total = run(job)[0]
    assert largest <= sum(param.numel() for param in model.model.layers[0].parameters())
    assert total >= model.num_parameters()


@dataclasses.dataclass
class _Watched:
    unit: object
    see: object

    def __enter__(self):
        gathered = self.unit.__enter__()
        self.see(gathered)
        return gathered

    def __exit__(self, *error):
        return self.unit.__exit__(*error)


@pytest.mark.parametrize("version", [1, 2])
def test_a_model_can_still_change_its_type_after_load_pretrained(tmp_path, version):
    saved = models.llama()
    saved.save_pretrained(tmp_path)

    def job():
        allow_sharding()
        accelerator = Accelerator(mixed_precision="bf16", **accelerator_options(f"fsdp{version}"))
        if version == 1:  # accelerate upcasts it.
            policy = MixedPrecision(torch.bfloat16)
            model = FullyShardedDataParallel(
                models.llama().bfloat16(), device_id=torch.device(DEVICE), mixed_precision=policy
            )
            load_pretrained(model, tmp_path)
            model = accelerator.prepare(model)
        else:
            load_pretrained(model := fully_shard(models.llama()), tmp_path)
            model.bfloat16()
        assert live_backend(model).startswith(f"FSDP{version}")
        model(input_ids=models.PROBE, labels=models.PROBE).loss.backward()
        return models.logits_of(model), {param.dtype for param in model.parameters() if param.grad is not None}

    logits, dtypes = run(job)[0]
    assert dtypes <= {torch.float32 if version == 1 else torch.bfloat16}
    torch.testing.assert_close(logits, models.logits_of(saved), atol=0.01, rtol=0)


@pytest.mark.parametrize("backend", ["fsdp1", "fsdp2"])
def test_a_first_save_in_the_middle_of_accumulating_changes_nothing(tmp_path, backend):
    def job(saves):
        loop = Loop(backend, [models.llama])
        model, optimizer, _ = loop.parts[0]
        with loop.accelerator.no_sync(model):
            model(input_ids=models.PROBE + rank(), labels=models.PROBE).loss.backward()
        if saves:
            save_state(loop.accelerator, tmp_path)
        model(input_ids=models.PROBE, labels=models.PROBE.flip(0)).loss.backward()
        optimizer.step()
        return models.logits_of(model).tolist()

    assert run(lambda: job(True)) == run(lambda: job(False))


def test_an_edit_of_a_parameter_that_zero_3_keeps_whole_is_saved_and_survives(tmp_path):
    options = {"builders": [models.llama], "mixed_precision": "bf16"}

    def job():
        loop = Loop("zero3", **options)
        loop.epoch()
        model = loop.parts[0][0]
        model.module.model.norm.weight.data.clamp_(max=0.5)
        save_state(loop.accelerator, tmp_path)
        assert model.module.model.norm.weight.max() == 0.5
        logits = models.logits_of(model)
        loop.epoch()
        return logits, loop.outcome()

    logits, outcome = run(job)[0]
    assert torch.equal(models.logits_of(AutoModelForCausalLM.from_pretrained(tmp_path)).float(), logits.float())
    assert run(lambda: resumed("zero3", tmp_path, **options))[0] == outcome


@pytest.mark.core
@pytest.mark.parametrize("persistence_threshold", [0, 1 << 30])
def test_zero_3_has_finished_gathering_a_large_weight_that_a_small_bias_overtakes(persistence_threshold):
    def job():
        join_ranks()
        torch.manual_seed(0)
        model = torch.nn.Linear(1 << 20, 4)
        expected = model.weight.detach().clone().to(DEVICE)
        zero = {"stage": 3, "stage3_param_persistence_threshold": persistence_threshold}
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero | {"reduce_bucket_size": 10_000}}
        engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
        assert live_backend(engine) == BACKENDS["zero3"].live
        view, ends = backend_of(engine), []
        for _ in range(10):
            view.sync_compute_weights()
            with next(view.gathered_units()) as gathered:
                ends.append(torch.equal(gathered["weight"][:, -8:], expected[:, -8:]))
        return ends

    assert run(job) == [[True] * 10] * 2


def test_a_shard_that_no_unit_of_fsdp2_manages_is_checked_too():
    def job():
        join_ranks()
        model, mesh = models.llama(), torch.distributed.init_device_mesh(DEVICE, (2,))
        model.own = torch.nn.Parameter(distribute_tensor(torch.zeros(6, 2), mesh, [Shard(0)]))
        view = backend_of(fully_shard(model, mesh=mesh, ignored_params={model.own}))
        check_layout(view, job_ranks(30))
        return view.label()

    assert run(job) == ["FSDP2"] * 2
