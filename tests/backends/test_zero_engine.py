"""`load_pretrained` reaches ZeRO's master weights from a model that is given without its engine."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support import parallel
from tests.support.backends import shape_of
from tests.support.ranks import run
from tests.support.training import At, make_trainer, trained
from trainer_fsdp_fix import UnsupportedSetupError, load_pretrained

pytestmark = pytest.mark.training


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("zero2", marks=pytest.mark.core),
        pytest.param("zero3", marks=pytest.mark.core),
        pytest.param("zero2-tp", marks=[pytest.mark.slow, *parallel.MARKS]),
        pytest.param("zero3-tp", marks=[pytest.mark.slow, *parallel.MARKS]),
    ],
)
def test_the_next_step_keeps_a_load_into_the_bare_model(tmp_path, backend):
    model, source = parallel.on_load("single", parallel.even), tmp_path / "source/checkpoint-3"
    trained(source.parent, "single", model=model, stop=3)

    def job():
        trainer = make_trainer(tmp_path / "run", backend, model=model, learning_rate=0.0, max_steps=3)
        trainer.add_callback(At(1, lambda _: load_pretrained(trainer.model, source)))
        trainer.train()
        with pytest.raises(UnsupportedSetupError, match="part of a model that DeepSpeed trains"):
            load_pretrained(trainer.model.model, source)

    run(job, **shape_of(backend))
    saved = load_file(tmp_path / "run/checkpoint-3/model.safetensors")
    torch.testing.assert_close(saved, load_file(source / "model.safetensors"), rtol=0, atol=0)


def test_the_engine_of_an_earlier_trainer_is_passed_over(tmp_path):
    source = tmp_path / "source/checkpoint-3"
    trained(source.parent, "single", stop=3)

    def job():
        first = make_trainer(tmp_path / "first", "zero2", max_steps=1)
        first.train()
        second = make_trainer(tmp_path / "run", "zero2", model=lambda: first.model, learning_rate=0.0, max_steps=3)
        second.add_callback(At(1, lambda _: load_pretrained(second.model, source)))
        second.train()

    run(job)
    saved = load_file(tmp_path / "run/checkpoint-3/model.safetensors")
    torch.testing.assert_close(saved, load_file(source / "model.safetensors"), rtol=0, atol=0)
