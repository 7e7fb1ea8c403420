"""A seeded sample of the architecture sweep, and proof that the sweep can fail."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.sweeps import round_trips
from tests.sweeps.architectures import SHARDED, Status, check, check_sharded, main, sample

pytestmark = pytest.mark.training


@pytest.mark.parametrize("name", sample(3, seed="ci"))
def test_a_sample_in_one_process(tmp_path, name):
    verdict, _ = check(name, tmp_path)
    if verdict.status in (Status.NOT_BUILT, Status.UPSTREAM):
        pytest.skip(f"{verdict.status.value}: {verdict.detail}")
    assert verdict.status is not Status.FAILED, verdict.log[-3000:]


def test_granite_speech_is_exported_under_the_hubs_names_though_it_overrides_save_pretrained(tmp_path):
    verdict, _ = check("GraniteSpeechForConditionalGeneration", tmp_path)
    assert verdict.status is Status.PASSED, verdict.log[-3000:]


@pytest.mark.slow
def test_a_vision_language_model_on_each_sharded_backend(tmp_path):
    verdict, found = check("LlavaForConditionalGeneration", tmp_path)
    assert verdict.status is Status.PASSED, verdict.log[-3000:]
    for backend in SHARDED:
        verdict = check_sharded(found, tmp_path, backend)
        assert verdict.status is Status.PASSED, (backend, verdict.detail, verdict.log[-3000:])


def test_two_swapped_tensors_that_no_forward_pass_reaches_fail_the_sweep(monkeypatch, capsys):
    stock_save = round_trips.FSDPSafeTrainer.save_model

    def save_model(trainer, folder, **options):
        stock_save(trainer, folder, **options)
        if str(folder).endswith("saved"):
            tensors = {name: torch.clone(tensor) for name, tensor in load_file(folder / "model.safetensors").items()}
            first, second = [name for name in tensors if "vision" in name and name.endswith("norm1.bias")]
            save_file(tensors | {first: tensors[second], second: tensors[first]}, folder / "model.safetensors")

    monkeypatch.setattr(round_trips.FSDPSafeTrainer, "save_model", save_model)
    assert main(["LlavaForConditionalGeneration", "--sharded", "0"]) == 1
    assert "FAILED. save_model: AssertionError: 2 tensors differ" in capsys.readouterr().out
