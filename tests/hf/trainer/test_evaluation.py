"""Evaluation and generation on sharded models, against one process."""

import pytest
import torch
import transformers
from transformers import set_seed

from tests.support import models
from tests.support.backends import BACKENDS, live_backend
from tests.support.ranks import failure, run
from tests.support.training import assert_close, assert_same, make_trainer, train, trained
from trainer_fsdp_fix import FSDPSafeSeq2SeqTrainer

pytestmark = pytest.mark.training

SHARDED = ["fsdp2", "fsdp1", "zero2", "zero3"]


@pytest.mark.parametrize("backend", [pytest.param(name, marks=pytest.mark.core) for name in (*SHARDED, "ddp")])
@pytest.mark.slow_cases("zero3", "zero2")
def test_evaluation_leaves_no_trace_on_training(tmp_path, backend):
    def look(trainer):
        before = trainer.evaluate()["eval_loss"]
        predictions = trainer.predict(models.rows(5)).predictions
        set_seed(0)
        reference = models.llama()
        batch = transformers.default_data_collator(models.rows(5))
        torch.testing.assert_close(torch.tensor(predictions), reference(**batch).logits.detach())
        assert before == pytest.approx(alone)
        set_seed(42)

    options = {"model": lambda: models.llama(0.3), "max_steps": 4, "save_strategy": "no"}
    options["per_device_eval_batch_size"] = 3
    alone = run(lambda: make_trainer(tmp_path, "single", cls=transformers.Trainer).evaluate()["eval_loss"], 1)[0]
    evaluated = trained(tmp_path, backend, before=look, eval_strategy="steps", eval_steps=1, **options)
    assert_same(evaluated, trained(tmp_path, backend, **options), resumed_at=0)


@pytest.mark.parametrize(("backend", "full"), [("ddp", False), ("fsdp1", True), ("fsdp2", True)])
@pytest.mark.slow_cases("fsdp1-True", "ddp-False")
def test_evaluation_in_bf16_leaves_no_trace_either(tmp_path, backend, full):
    def twice(evaluates):
        def before(trainer):
            for _ in range(2):
                assert not evaluates or trainer.evaluate()["eval_loss"] < 4
                trainer.train()

        return trained(tmp_path, backend, before=before, bf16=True, bf16_full_eval=full, max_steps=2)[0].logits

    assert torch.equal(twice(True), twice(False))


def test_a_model_that_training_would_leave_unwrapped_is_refused(tmp_path):
    def prepare(trainer):
        trainer.accelerator.prepare_model(trainer.model, evaluation_mode=True)

    assert "wrapped by neither DDP" in failure(lambda: train(tmp_path, "ddp", before=prepare))


def add_a_gain(model):
    model.requires_grad_(False)
    model.model.gain = torch.nn.Parameter(torch.ones(12))
    model.model.norm.register_forward_hook(lambda _, __, hidden: hidden * model.model.gain)
    return model


@pytest.mark.parametrize(
    ("backend", "extend"),
    [*((name, models.add_lora) for name in (*SHARDED, "ddp")), ("fsdp1", add_a_gain), ("fsdp2", add_a_gain)],
)
def test_evaluate_extend_and_train(tmp_path, backend, extend):
    def before(trainer):
        trainer.evaluate()
        trainer.model = extend(trainer.model)

    assert_close(
        trained(tmp_path, backend, before=before), trained(tmp_path / "alone", "single", before=before), resumed_at=0
    )


@pytest.mark.parametrize("backend", ["fsdp2", "fsdp1", "ddp", "zero2"])
def test_parameters_that_nothing_synchronises_are_refused(tmp_path, backend):
    def before(trainer):
        trainer.train()
        next(one for one in trainer.model.modules() if "RMSNorm" in type(one).__name__).late = torch.nn.Parameter(
            torch.ones(2)
        )

    error = failure(lambda: train(tmp_path, backend, before=before, max_steps=1, save_strategy="no"))
    assert "input_layernorm.late is trainable" in error
    assert "would drift apart" in error


def t5():
    sizes = {"vocab_size": models.VOCABULARY, "d_model": 12, "d_kv": 3, "d_ff": 7, "num_layers": 2, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(**sizes, dropout_rate=0, decoder_start_token_id=0)
    )


@pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=[pytest.mark.core] * (name != "zero2")) for name in SHARDED]
)
@pytest.mark.slow_cases("zero3", "zero2")
def test_predict_with_generate(tmp_path, backend):
    def job(backend):
        trainer = make_trainer(
            tmp_path,
            backend,
            model=t5,
            cls=FSDPSafeSeq2SeqTrainer,
            arguments_class=transformers.Seq2SeqTrainingArguments,
            given={"compute_metrics": lambda seen: {"sum": int(seen.predictions.sum()), "rows": len(seen.label_ids)}},
            predict_with_generate=True,
            generation_max_length=6,
            per_device_eval_batch_size=2,
            save_strategy="no",
            max_steps=4,
            learning_rate=0.05,
        )
        first = trainer.predict(models.rows(2)).predictions.tolist()
        trainer.train()
        assert live_backend(trainer.model_wrapped) == BACKENDS[backend].live
        weights = [weight.data.clone() for weight in trainer._fsdp_safe.context.model().weights]
        outputs = [trainer.predict(models.rows(count)) for count in (7, 1)]
        torch.testing.assert_close(
            [weight.data for weight in trainer._fsdp_safe.context.model().weights], weights, rtol=0, atol=0
        )
        return first, [(one.predictions.tolist(), one.metrics["test_sum"], one.metrics["test_rows"]) for one in outputs]

    expected = run(lambda: job("single"), 1)[0]
    assert [len(rows) for rows, _, _ in expected[1]] == [7, 1]
    assert run(lambda: job(backend), 3) == [expected] * 3
