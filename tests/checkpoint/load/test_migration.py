"""Format 1 scrambled two set-ups. `tests/formats/1-*` are checkpoints of them, which the release of that format wrote.

Beside each, `logits.json` has the live model's outputs at step 3, where it was saved, and at step 6.
"""

import dataclasses
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, ConvNextForImageClassification

from tests.formats.test_stored_checkpoints import FORMATS, counting
from tests.support import models
from tests.support.backends import zero_config
from tests.support.commands import cli
from tests.support.layout_faults import ignore_strides, trust_deepspeeds_table
from tests.support.loops import resumed as resumed_loop
from tests.support.loops import through
from tests.support.ranks import failure, run
from tests.support.training import make_trainer, train, trained
from trainer_fsdp_fix import load_pretrained
from trainer_fsdp_fix.formats import manifest

pytestmark = pytest.mark.training

ROUND_ROBIN = {"deepspeed": zero_config("zero2", round_robin_gradients=True)}
SET_UPS = {
    "round-robin": ("zero2", ROUND_ROBIN),
    "round-robin-adafactor": ("zero2", ROUND_ROBIN | {"optim": "adafactor"}),
    "channels-last": ("fsdp1", {"model": models.convnext}),
}


def old(name, tmp_path):
    return shutil.copytree(FORMATS / f"1-{name}/checkpoint-3", tmp_path / "checkpoint-3")


def assert_logits(name, step, logits):
    expected = json.loads((FORMATS / f"1-{name}/logits.json").read_text())[str(step)]
    torch.testing.assert_close(logits.flatten()[-10:], torch.tensor(expected), atol=1e-5, rtol=0)


def opened(name, folder):
    kind = models.ConvNextForImageClassification if name == "channels-last" else AutoModelForCausalLM
    return models.logits_of(kind.from_pretrained(folder))


@pytest.mark.parametrize("name", SET_UPS)
def test_resumes_on_the_layout_that_wrote_it_and_then_saves_correctly(tmp_path, name):
    backend, options = SET_UPS[name]
    with pytest.raises(AssertionError, match="not close"):
        assert_logits(name, 3, opened(name, old(name, tmp_path)))
    resumed = trained(tmp_path, backend, resume=True, data=counting, **options)[0]
    assert resumed.first_step == 3
    assert_logits(name, 6, resumed.logits)
    assert_logits(name, 6, opened(name, tmp_path / "checkpoint-6"))
    assert sum("repaired as they are read" in text for text in resumed.warnings) == 1


@pytest.mark.parametrize(("backend", "ranks", "options"), [("fsdp2", 2, {}), ("zero2", 3, ROUND_ROBIN)])
def test_round_robin_is_repaired_on_another_layout(tmp_path, backend, ranks, options):
    resumed = trained(tmp_path, backend, ranks=ranks, resume=old("round-robin", tmp_path), data=counting, **options)
    assert_logits("round-robin", 6, resumed[0].logits)


def test_state_that_is_not_elementwise_is_refused_without_round_robin(tmp_path):
    folder = old("round-robin-adafactor", tmp_path)
    assert "loads only on the layout that saved it" in failure(
        lambda: train(tmp_path, "zero2", resume=folder, optim="adafactor")
    )


def test_the_commands_and_load_pretrained_know_round_robin(tmp_path):
    folder = old("round-robin", tmp_path)
    (folder / "config.json").write_text((folder / "config.json").read_text() + "\n")
    assert "scrambled" in cli("verify", folder, "--accept-edits", status=1)
    assert json.loads((folder / "fsdp_safe.json").read_text())["format"] == 1
    cli("export", folder, tmp_path / "out", "--resumable")
    assert_logits("round-robin", 3, opened("round-robin", tmp_path / "out"))
    assert_logits(
        "round-robin", 6, trained(tmp_path / "on", "single", resume=tmp_path / "out", data=counting)[0].logits
    )

    def job():
        load_pretrained(model := models.llama(), folder)
        return models.logits_of(model)

    assert_logits("round-robin", 3, run(job, 1)[0])


def test_without_the_optimizers_groups_only_its_own_layout_can_repair_it(tmp_path):
    folder = old("round-robin", tmp_path)
    shutil.rmtree(folder / "optimizer")
    assert "its weights are scrambled" in cli("export", folder, tmp_path / "out", status=2)
    assert not (tmp_path / "out").exists()

    def job():
        trainer = make_trainer(tmp_path / "new", "zero2", max_steps=1, save_strategy="no", **ROUND_ROBIN)
        trainer.train()
        trainer._load_from_checkpoint(str(folder))
        return models.logits_of(trainer.model)

    assert_logits("round-robin", 3, run(job)[0])


def test_without_the_arguments_the_live_config_decides(tmp_path):
    """A custom loop's checkpoint has none either."""
    folder = old("round-robin", tmp_path)
    (folder / "training_args.bin").unlink()
    cli("verify", folder, "--accept-edits")
    assert "If DeepSpeed's config had round_robin_gradients" in cli("export", folder, tmp_path / "out")
    resumed = trained(tmp_path, "zero2", resume=True, data=counting, **ROUND_ROBIN)[0]
    assert_logits("round-robin", 6, resumed.logits)
    assert any("assuming that round_robin_gradients was set" in text for text in resumed.warnings)


def test_channels_last_is_repaired_under_any_fsdp1(tmp_path):
    options = {"resume": old("channels-last", tmp_path), "data": counting, "model": models.convnext}
    assert_logits("channels-last", 6, trained(tmp_path, "fsdp1-flat", ranks=3, **options)[0].logits)


@pytest.mark.parametrize("backend", ["ddp", "zero2"])
def test_channels_last_is_refused_elsewhere(tmp_path, backend):
    folder = old("channels-last", tmp_path)
    error = failure(lambda: train(tmp_path, backend, resume=folder, model=models.convnext))
    assert "convnext.embeddings.patch_embeddings.weight" in error
    assert "load them under FSDP1, which repairs them" in error


def test_export_says_that_it_cannot_know_the_memory_format(tmp_path):
    output = cli("export", old("channels-last", tmp_path), tmp_path / "out")
    assert "If the model was in channels_last when it was saved" in output
    assert ConvNextForImageClassification.from_pretrained(tmp_path / "out").config.hidden_sizes == [3, 5]


def saved_as_format_1(folder, fault, job):
    """Run `job` with one of that format's faults put back, for set-ups of which no checkpoint is kept."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        fault(monkeypatch)
        monkeypatch.setenv("FSDP_SAFE_CHECK_LAYOUT", "false")
        results = run(job)
    manifest.write(dataclasses.replace(manifest.read(folder), format=1), folder)
    return results


def test_each_model_of_a_loop_is_repaired_by_its_own_memory_format(tmp_path):
    options = {"builders": [models.llama, models.column_major]}
    whole = saved_as_format_1(tmp_path, ignore_strides, lambda: through("fsdp1", tmp_path, **options))
    assert run(lambda: resumed_loop("fsdp1", tmp_path, **options)) == whole


class Tensors(torch.nn.Module):
    """Has a parameter under each name of a file."""

    def __init__(self, path):
        super().__init__()
        for name, tensor in load_file(path).items():
            module, (*parents, last) = self, name.split(".")
            for parent in parents:
                module.add_module(parent, getattr(module, parent, torch.nn.Module()))
                module = getattr(module, parent)
            module.register_parameter(last, torch.nn.Parameter(tensor.clone()))

    def forward(self, input_ids, labels):
        return {"loss": sum(param.sum() for param in self.parameters())}


def test_tensors_that_are_renamed_or_fused_on_loading_are_repaired_first(tmp_path):
    """transformers 4 trains each expert's matrices under the names of the Hub, and transformers 5 fuses them."""
    original = models.mixtral()
    original.save_pretrained(tmp_path)
    options = {"model": lambda: Tensors(tmp_path / "model.safetensors"), "max_steps": 3, "learning_rate": 0}
    folder = tmp_path / "checkpoint-3"
    saved_as_format_1(
        folder, trust_deepspeeds_table, lambda: make_trainer(tmp_path, "zero2", **options, **ROUND_ROBIN).train()
    )

    def job():
        load_pretrained(model := models.mixtral(), folder)
        return models.logits_of(model)

    assert torch.equal(run(job, 1)[0], models.logits_of(original))
