"""What cannot be saved or loaded is refused on every rank, by name, before anything is changed."""

import pytest
import torch

from tests.support import models
from tests.support.ranks import failure, rank, run
from tests.support.training import At, assert_opens, make_trainer, names_in, reference, train, trained
from trainer_fsdp_fix import CheckpointError

pytestmark = pytest.mark.training


def test_replicas_that_differ(tmp_path):
    def drift(trainer):
        trainer.add_callback(At(3, lambda _: trainer.model.model.norm.weight.data.add_(rank() == 2)))

    error = failure(lambda: train(tmp_path, "ddp", before=drift), 3)
    assert error.startswith("CheckpointError")
    assert "model.norm.weight differs between rank 0 and rank 2" in error
    assert names_in(tmp_path) == []


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"intermediate_size": 20}, "model.layers.0.mlp.gate_proj.weight is [19, 12] in the checkpoint and [20, 12]"),
        ({"num_hidden_layers": 3}, "model.layers.2.self_attn.q_proj.weight is not in the checkpoint"),
        ({"num_hidden_layers": 1}, "model.layers.1.self_attn.q_proj.weight is not in the model"),
    ],
)
def test_a_model_of_another_shape(tmp_path, changes, named):
    reference(tmp_path, "single", stop=3)

    def job():
        trainer = make_trainer(tmp_path, "fsdp2", model=lambda: models.llama(**changes))
        before = models.logits_of(trainer.model)
        with pytest.raises(CheckpointError) as caught:
            trainer.train(True)
        assert torch.equal(models.logits_of(trainer.model), before)
        return str(caught.value)

    assert all(named in error for error in run(job))


def test_nothing_to_resume_from(tmp_path):
    assert "No valid checkpoint found in output directory" in failure(lambda: train(tmp_path, "fsdp2", resume=True))
    error = failure(lambda: train(tmp_path, "fsdp2", resume=tmp_path / "checkpoint-8"))
    assert f"there is no checkpoint at {tmp_path}/checkpoint-8" in error


@pytest.mark.parametrize("async_save", [False, True])
def test_replicas_that_differ_in_the_last_bit_are_saved_with_one_warning(tmp_path, async_save):
    def nudge(trainer):
        weight = trainer.model.model.norm.weight
        for step in (3, 6):
            trainer.add_callback(At(step, lambda _: rank() and weight.data.nextafter_(weight.data + 1)))

    result = trained(tmp_path, "ddp", before=nudge, safe={"async_save": async_save})[0]
    assert sum("model.norm.weight differs between rank 0 and rank 1, by rounding" in w for w in result.warnings) == 1
    assert_opens(tmp_path / "checkpoint-6", result.logits)
