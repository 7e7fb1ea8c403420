"""Choosing among the sources in an external checkpoint."""

import pytest
import torch
from safetensors.torch import save_file

from tests.support.stored import file_set_of
from trainer_fsdp_fix.formats.external import detect

WHOLE = {"embed.weight": torch.ones(8, 4), "norm.weight": torch.ones(4)}
OPTIMIZER = {"state": {}, "param_groups": [{"params": [0, 1]}]}


def sources(contents):
    return {item: weights.source for item, weights in contents.weights.items()}


def test_an_empty_folder_holds_nothing(tmp_path):
    assert detect.read(file_set_of(tmp_path)) == detect.ExternalContents()


def test_fsdps_own_file_comes_before_the_one_for_from_pretrained(tmp_path):
    save_file(WHOLE, tmp_path / "model.safetensors")
    torch.save(WHOLE, tmp_path / "pytorch_model_fsdp.bin")
    for rank in (0, 10):
        (tmp_path / f"rng_state_{rank}.pth").touch()
    contents = detect.read(file_set_of(tmp_path))
    assert sources(contents) == {"model": "pytorch_model_fsdp.bin"}
    assert (contents.backend, contents.ranks, contents.problems) == ("FSDP full", 11, [])


@pytest.mark.parametrize(
    ("content", "problem"),
    [({**WHOLE, "embed.weight": torch.ones(16)}, "holds a flat slice"), ([1], "does not hold what its name says")],
)
def test_the_next_source_stands_in_for_a_damaged_one(tmp_path, content, problem):
    save_file(WHOLE, tmp_path / "model.safetensors")
    torch.save(content, tmp_path / "pytorch_model_fsdp.bin")
    contents = detect.read(file_set_of(tmp_path))
    assert sources(contents) == {"model": "model.safetensors"}
    assert [problem in str(error) for error in contents.problems] == [True]


def test_only_deepspeeds_newest_folder_is_tried(tmp_path):
    for name in ("global_step9", "global_step10", "pytorch_model"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "other").touch()
    contents = detect.read(file_set_of(tmp_path))
    assert (contents.backend, [str(error).split()[0] for error in contents.problems]) == ("ZeRO", ["global_step10"])


def test_numbered_models_and_optimizers(tmp_path):
    save_file(WHOLE, tmp_path / "model.safetensors")
    torch.save(WHOLE, tmp_path / "pytorch_model_1.bin")
    for name in ("optimizer.pt", "optimizer_1.bin", "optimizer_2.bin"):
        torch.save(OPTIMIZER, tmp_path / name)
    file_set = file_set_of(tmp_path)
    assert sources(detect.read(file_set)) == {"model": "model.safetensors", "model_1": "pytorch_model_1.bin"}
    assert list(detect.read(file_set).optimizers) == ["optimizer", "optimizer_1", "optimizer_2"]
    assert detect.read(file_set, optimizers=False).optimizers == {}
    first_refused = detect.read(file_set, find_slices=lambda weights: list(weights.tensors))
    assert list(first_refused.weights) == ["model_1"]
