"""`load_best_model_at_end`."""

import shutil

import pytest
import torch

from tests.support import models
from tests.support.ranks import failure
from tests.support.training import best_at, names_in, train, trained

pytestmark = pytest.mark.training


def assert_at_step_2(results, folder, backend, **options):
    expected = trained(folder / "reference", backend, stop=2, **best_at(2) | options)
    for result in results:
        assert max(result.losses) == 4
        assert result.best.endswith("checkpoint-2")
        assert torch.equal(result.logits, expected[0].logits)


@pytest.mark.core
@pytest.mark.parametrize(
    "backend",
    [
        "fsdp2",
        "fsdp1",
        "single",
        "zero3",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("fsdp1-flat", "grad-op", "ddp", "zero2")),
    ],
)
def test_with_save_only_model_and_a_limit_of_one(tmp_path, backend):
    results = trained(tmp_path / "run", backend, save_only_model=True, save_total_limit=1, **best_at(2))
    assert_at_step_2(results, tmp_path, backend)
    assert names_in(tmp_path / "run") == ["checkpoint-2"]


@pytest.mark.parametrize("backend", ["fsdp2", "fsdp1", "zero3"])
@pytest.mark.slow_cases("zero3", "fsdp1")
def test_with_adapters_in_bf16(tmp_path, backend):
    options = {"model": models.lora, "bf16": True}
    assert_at_step_2(trained(tmp_path / "run", backend, **best_at(2), **options), tmp_path, backend, **options)


def test_four_ranks_that_compute_different_metrics_make_one_decision(tmp_path):
    results = trained(tmp_path / "run", "fsdp2", ranks=4, save_total_limit=2, **best_at(2, by_rank=True))
    assert_at_step_2(results, tmp_path, "fsdp2", ranks=4)
    assert names_in(tmp_path / "run") == ["checkpoint-2", "checkpoint-4"]


@pytest.mark.parametrize("saves", [{"save_steps": 3}, {"save_strategy": "best"}], ids=str)
def test_the_best_step_is_saved_even_if_no_save_was_planned(tmp_path, saves):
    assert_at_step_2(trained(tmp_path / "run", "single", **best_at(2) | saves), tmp_path, "single")


def test_the_best_survives_a_resume_in_a_moved_folder(tmp_path):
    trained(tmp_path / "old", "fsdp2", stop=3, **best_at(2))
    (tmp_path / "old").rename(tmp_path / "new")
    assert_at_step_2(trained(tmp_path / "new", "fsdp2", resume=True, **best_at(2)), tmp_path, "fsdp2")


def test_a_lost_best_checkpoint_is_reported_at_the_start(tmp_path):
    trained(tmp_path, "single", stop=3, **best_at(2))
    shutil.rmtree(tmp_path / "checkpoint-2")
    assert "checkpoint-2, is on no node" in failure(lambda: train(tmp_path, "fsdp2", resume=True, **best_at(2)))
