"""Files of whole tensors, as torch and the safetensors library write them."""

import argparse
import json

import pytest
import torch
from safetensors.torch import save_file

from tests.support.stored import assert_holds, file_set_of, values_of
from trainer_fsdp_fix import CheckpointError, DamagedCheckpointError
from trainer_fsdp_fix.formats.external.full_state_dict import read_optimizer, read_weights

FIRST, SECOND = {"a.weight": torch.arange(6.0).view(2, 3)}, {"b.weight": torch.arange(4).bfloat16()}


@pytest.mark.parametrize(("ending", "save"), [("safetensors", save_file), ("bin", torch.save)])
def test_an_index_of_files(tmp_path, ending, save):
    index, files = f"model.{ending}.index.json", {"a.weight": f"1.{ending}", "b.weight": f"2.{ending}"}
    (tmp_path / index).write_text(json.dumps({"weight_map": files}))
    save(FIRST, tmp_path / f"1.{ending}")
    with pytest.raises(DamagedCheckpointError, match=f"2.{ending} is missing"):
        read_weights(file_set_of(tmp_path), index)
    save(SECOND, tmp_path / f"2.{ending}")
    weights = read_weights(file_set_of(tmp_path), index)
    assert_holds(tmp_path, weights.tensors, FIRST | SECOND)
    assert not weights.live_names


def test_fsdps_file_loses_the_wrappers_names_and_keeps_extra_state(tmp_path):
    saved = {"_orig_mod.a.weight": FIRST["a.weight"], "_orig_mod.a._extra_state": {"seen": [torch.ones(2), 3]}}
    torch.save(saved, tmp_path / "pytorch_model_fsdp.bin")
    weights = read_weights(file_set_of(tmp_path), "pytorch_model_fsdp.bin")
    assert weights.live_names
    assert_holds(tmp_path, weights.tensors, FIRST)
    tensor, number = weights.extra_state["a."]["seen"]
    assert (values_of(tmp_path, tensor).tolist(), number) == ([1, 1], 3)


def test_an_adapter_comes_with_further_adapters_and_the_weights_trained_beside_it(tmp_path):
    (tmp_path / "second").mkdir()
    save_file(FIRST, tmp_path / "adapter_model.safetensors")
    save_file({"a.weight": torch.ones(1)}, tmp_path / "second/adapter_model.safetensors")
    save_file(SECOND, tmp_path / "non_adapter_weights.safetensors")
    weights = read_weights(file_set_of(tmp_path), "adapter_model.safetensors")
    assert_holds(tmp_path, weights.tensors, FIRST | SECOND | {"second/a.weight": torch.ones(1)})


@pytest.mark.parametrize(
    ("content", "message"),
    [({}, "holds no tensor"), ({"weight": argparse.Namespace()}, r"not a plain tensor but argparse\.Namespace")],
)
def test_a_file_without_plain_tensors_is_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match=message):
        read_weights(file_set_of(tmp_path), "pytorch_model.bin")


def test_an_optimizers_state_dict(tmp_path):
    param = torch.nn.Parameter(torch.zeros(2, 3))
    optimizer, param.grad = torch.optim.AdamW([param]), FIRST["a.weight"]
    optimizer.step()
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    stored = read_optimizer(file_set_of(tmp_path), "optimizer.pt")
    assert stored.groups == optimizer.state_dict()["param_groups"]
    assert stored.state[0].pop("step") == optimizer.state[param].pop("step") == 1
    assert_holds(tmp_path, stored.state[0], optimizer.state[param])
