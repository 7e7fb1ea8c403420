"""The `export` command, on checkpoints that no trainer wrote."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.support.commands import cli
from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.checkpoint.manager import CheckpointManager
from trainer_fsdp_fix.checkpoint.save.writes import BytesWrite
from trainer_fsdp_fix.checkpoint.state.model_weights import ModelWeights
from trainer_fsdp_fix.cli.export import _parse_size
from trainer_fsdp_fix.cli.output import MisuseError
from trainer_fsdp_fix.distributed.ranks import Ranks


@pytest.mark.parametrize(
    ("text", "size"),
    [("500", 500), ("3kB", 3000), ("5gb", 5 * 10**9), (" 1.5 G", 15 * 10**8), ("5Gi", 5 << 30), ("2TiB", 2 << 40)],
)
def test_sizes(text, size):
    assert _parse_size(text) == size


@pytest.mark.parametrize("text", ["", "0", "-5GB", "5 mangoes", "nan", "inf"])
def test_what_is_no_size(text):
    with pytest.raises(MisuseError, match="such as 500MB"):
        _parse_size(text)


def test_a_config_deep_in_a_checkpoint_is_not_the_models(tmp_path):
    model = nn.Linear(3, 2)
    with CheckpointManager(Ranks()).saving(tmp_path / "checkpoint-1") as pending:
        pending.add([ModelWeights("model", backend_of(model))])
        pending.add_write(BytesWrite("teacher/reference/adapter_config.json", b"{}"))
    cli("export", tmp_path / "checkpoint-1", tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["model.safetensors"]
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), dict(model.state_dict()))


@pytest.mark.parametrize(
    "layer",
    [
        {"weight": torch.ones(4, 4).to(torch.float8_e4m3fn), "weight_scale_inv": torch.rand(2, 2)},
        {"weight": torch.ones(4, 4, dtype=torch.int8), "SCB": torch.rand(4)},
        {"qweight": torch.ones(1, 4, dtype=torch.int32), "scales": torch.rand(1, 4).half()},
    ],
    ids=["fp8", "int8", "gptq"],
)
def test_dtype_leaves_a_quantised_layer_and_its_scales_alone(tmp_path, layer):
    kept = {f"layer.{name}": tensor for name, tensor in layer.items()} | {"norm.num_batches_tracked": torch.tensor(1)}
    cast = {"layer.bias": torch.rand(4), "norm.weight": torch.rand(4)}
    (tmp_path / "model").mkdir()
    save_file(kept | cast, tmp_path / "model/model.safetensors")
    cli("export", tmp_path / "model", tmp_path / "out", "--dtype", "bf16")
    expected = kept | {name: tensor.bfloat16() for name, tensor in cast.items()}
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), expected, rtol=0, atol=0)
