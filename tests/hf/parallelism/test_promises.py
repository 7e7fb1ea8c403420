"""Tensor and expert parallelism keep the promises that FSDP does."""

import shutil

import peft
import pytest
import torch
from accelerate import Accelerator, ParallelismConfig
from safetensors.torch import load_file
from transformers import set_seed

from tests.support import models, parallel
from tests.support.backends import BACKENDS, live_backend, shape_of
from tests.support.device import allow_sharding
from tests.support.parallel import even, llama, moe, on_load, packed, slow
from tests.support.ranks import failure, run
from tests.support.training import (
    At,
    assert_close,
    assert_opens,
    assert_same,
    best_at,
    check_exact_resume,
    make_trainer,
    reference,
    result_of,
    train,
    trained,
)
from trainer_fsdp_fix import FSDPSafeTrainer, load_state, save_state

pytestmark = parallel.MARKS


@pytest.mark.parametrize(
    ("backend", "build"),
    [
        ("tp", llama),
        ("fsdp-tp", packed),
        ("ep", moe),
        ("fsdp-tp-ep", moe),
        ("zero3-tp", llama),
        slow("tp", packed),
        slow("tp", moe),
        slow("tp4", llama),
        slow("fsdp-tp", llama),
        slow("hsdp-tp", llama),
        slow("fsdp-ep", moe),
        slow("zero2-tp", llama),
        slow("zero2-packed-tp", packed),
    ],
)
def test_background_saves_resume_exactly_with_dropout_and_open(tmp_path, backend, build):
    options = {"model": on_load(backend, build, dropout=0.3), "safe": {"async_save": True}}
    whole = check_exact_resume(tmp_path, backend, **options)
    assert_opens(tmp_path / "whole/checkpoint-6", whole[0].logits)
    names = load_file(parallel.pretrained(build, dropout=0.3) / "model.safetensors").keys()
    assert load_file(tmp_path / "whole/checkpoint-6/model.safetensors").keys() == names


@pytest.mark.parametrize(
    ("backend", "build"), [("zero2-tp", llama), ("tp", moe), slow("fsdp-tp", llama), slow("fsdp-tp-ep", moe)]
)
def test_blocking_saves_resume_exactly_in_bf16(tmp_path, backend, build):
    options = {"model": on_load(backend, build, dropout=0.3), "bf16": True, "safe": {"async_save": False}}
    whole = check_exact_resume(tmp_path, backend, **options)
    assert_opens(tmp_path / "whole/checkpoint-6", whole[0].logits, tolerance=0.05)


@pytest.mark.parametrize("backend", ["fsdp-tp", slow("tp"), slow("hsdp-tp")])
def test_lora(tmp_path, backend):
    def build():
        base = on_load(backend)()
        set_seed(1)
        return peft.get_peft_model(base, models.lora_config(target_modules=["q_proj", "o_proj"]))

    whole = check_exact_resume(tmp_path, backend, model=build)
    model = peft.PeftModel.from_pretrained(on_load("single")(), tmp_path / "whole/checkpoint-6")
    torch.testing.assert_close(models.logits_of(model), whole[0].logits)


@pytest.mark.parametrize("backend", ["ep", slow("fsdp-tp")])
def test_a_head_that_is_replaced_after_loading(tmp_path, backend):
    def build():
        model = on_load(backend, moe)()
        set_seed(1)
        model.lm_head = torch.nn.Linear(model.config.hidden_size, models.VOCABULARY, bias=False)
        return model

    whole = check_exact_resume(tmp_path, backend, model=build)
    assert_opens(tmp_path / "whole/checkpoint-6", whole[0].logits)


class WithOwnSaveModel(FSDPSafeTrainer):
    def save_model(self, output_dir=None, _internal_call=False):
        self._save(output_dir)  # As stock's does for a model that was sharded as it was loaded.


@pytest.mark.parametrize(
    ("backend", "build", "cls"),
    [
        ("tp", moe, FSDPSafeTrainer),
        ("tp", llama, WithOwnSaveModel),
        slow("fsdp-tp-ep", moe, FSDPSafeTrainer),
        slow("zero2-tp", even, FSDPSafeTrainer),
        slow("zero3-tp", even, FSDPSafeTrainer),
    ],
)
def test_the_best_model_is_loaded_and_saved(tmp_path, backend, build, cls):
    def job():
        trainer = make_trainer(tmp_path / "run", backend, model=on_load(backend, build), cls=cls, **best_at(2))
        trainer.train()
        trainer.save_model(tmp_path / "final")
        return result_of(trainer, backend)

    result = run(job, **shape_of(backend))[0]
    assert result.best.endswith("checkpoint-2")
    assert_opens(tmp_path / "run/checkpoint-2", result.logits)
    assert_opens(tmp_path / "final", result.logits)


@pytest.mark.parametrize("backend", ["tp", slow("fsdp-tp")])
def test_one_private_disk_is_lost_and_then_all(tmp_path, disks, backend):
    model, ranks = on_load(backend), shape_of(backend)["ranks"]

    def on(*order, **options):
        options |= {"model": model, "safe": {"remote": tmp_path / "remote"}, "save_steps": 2}
        return run(lambda: train(disks.here() / "out", backend, **options), ranks, **disks.on(*order))

    whole = reference(tmp_path / "whole", backend, model=model)
    on(0, 1, stop=2)
    shutil.rmtree(tmp_path / "remote")
    on(2, 1, resume=True, given={"callbacks": [At(4, lambda control: setattr(control, "should_training_stop", True))]})
    assert_same(on(3, 4, resume=True), whole, resumed_at=4)
    assert_opens(disks[3] / "out/checkpoint-6", whole[0].logits)


@pytest.mark.parametrize(("backend", "build"), [("tp", llama), slow("fsdp-tp", llama), slow("ep", moe)])
def test_a_custom_loop(tmp_path, backend, build):
    ranks = shape_of(backend)["ranks"]

    def loop(*, resumes):
        allow_sharding()
        model = on_load(backend, build, dropout=0.3)().train()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2, foreach=False)
        if backend == "ep":
            accelerator = Accelerator()
            model = accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
            optimizer = accelerator.prepare(optimizer)
        else:
            accelerator = Accelerator(parallelism_config=ParallelismConfig(tp_size=2, dp_shard_size=ranks // 2))
            model, optimizer = accelerator.prepare(model, optimizer)
        assert live_backend(model) == BACKENDS[backend].live

        def step():
            accelerator.backward(model(input_ids=models.PROBE, labels=models.PROBE).loss)
            optimizer.step()
            optimizer.zero_grad()
            return models.logits_of(model)

        if resumes:
            load_state(accelerator, tmp_path)
            return step()
        step()
        save_state(accelerator, tmp_path)
        return models.logits_of(model), step()

    saved, later = run(lambda: loop(resumes=False), ranks)[0]
    assert_opens(tmp_path, saved)
    assert all(torch.equal(logits, later) for logits in run(lambda: loop(resumes=True), ranks))


def test_a_model_from_model_init(tmp_path):
    def job(**options):
        return train(tmp_path, "tp", model=lambda: None, given={"model_init": on_load("tp")}, **options)

    assert "parallelism_config=ParallelismConfig(tp_size=2, dp_shard_size=1)" in failure(job)
    whole = reference(tmp_path / "whole", "tp", model=on_load("tp"))
    results = run(lambda: job(parallelism_config=ParallelismConfig(tp_size=2, dp_shard_size=1)))
    assert_same(results, whole, resumed_at=0)
    assert_opens(tmp_path / "checkpoint-6", results[0].logits)


@pytest.mark.parametrize("backend", ["tp", slow("zero2-tp")])
def test_the_last_step_is_saved_after_an_error(tmp_path, backend):
    def job():
        trainer = make_trainer(tmp_path / "parts", backend, model=model, safe={"save_on_error": True}, save_steps=9)

        def fail(*_):
            if trainer.state.global_step == 2:
                raise MemoryError

        trainer.model.register_forward_pre_hook(fail)
        with pytest.raises(MemoryError):
            trainer.train()

    model = on_load(backend)
    run(job, **shape_of(backend))
    resumed = trained(tmp_path / "parts", backend, model=model, resume=True)
    assert resumed[0].first_step == 2
    assert torch.equal(resumed[0].logits, reference(tmp_path / "whole", backend, model=model)[0].logits)


def test_context_parallelism_resumes_exactly(tmp_path):
    """The model has no attention layer, since torch cannot split one on a CPU."""

    def job(folder, **options):
        options |= {"parallelism_config": ParallelismConfig(dp_shard_size=2, cp_size=2)}
        options |= {"per_device_train_batch_size": 6, "fsdp_config": {"auto_wrap_policy": "NO_WRAP"}}
        return train(folder, "fsdp2", model=lambda: models.llama(num_hidden_layers=0), **options)

    whole = run(lambda: job(tmp_path / "whole"), 4)
    shutil.copytree(tmp_path / "whole/checkpoint-3", tmp_path / "parts/checkpoint-3")
    assert_same(run(lambda: job(tmp_path / "parts", resume=True), 4), whole, resumed_at=3)
    assert_opens(tmp_path / "whole/checkpoint-6", whole[0].logits)


@pytest.mark.slow
def test_lora_beside_fsdp_trains_as_it_does_without(tmp_path):
    def build(layout):
        base = on_load(layout)()
        set_seed(1)
        return peft.get_peft_model(base, models.lora_config(target_modules=["q_proj", "o_proj"]))

    trained(tmp_path, "single", model=lambda: build("single"), save_steps=1, stop=1)
    shutil.copytree(tmp_path / "checkpoint-1", tmp_path / "single/checkpoint-1")
    whole = trained(tmp_path / "single", "single", model=lambda: build("single"), resume=True)
    resumed = trained(tmp_path, "fsdp-tp", model=lambda: build("fsdp-tp"), resume=True)
    assert_close(resumed, whole, resumed_at=1, tolerance=1e-4)
