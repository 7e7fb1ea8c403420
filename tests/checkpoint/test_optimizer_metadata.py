"""The content of `optimizer/state.pt`."""

import pytest
import torch

from trainer_fsdp_fix.backends.optimizer import ScalarState
from trainer_fsdp_fix.checkpoint.optimizer_metadata import OptimizerMetadata, PerRankFiles, SavedGroup
from trainer_fsdp_fix.formats import safe_pickle

GROUPS = [SavedGroup(["weight"], {"lr": 0.1, "betas": (0.9, 0.99)})]


@pytest.mark.parametrize(
    "fields",
    [
        {"dtypes": {"weight": torch.bfloat16}, "scalars": {"weight": {"step": ScalarState(3.0, torch.float32)}}},
        {"per_rank": PerRankFiles({"abc": "optimizer/rank-00000.pt"}, {1: "optimizer/rank-00001.pt"})},
    ],
    ids=["element-wise", "per rank"],
)
def test_it_survives_a_file_that_torch_loads_with_weights_only(tmp_path, fields):
    metadata = OptimizerMetadata("AdamW", GROUPS, {"loss_scale": 8.0}, ["weight"], **fields)
    (tmp_path / "state.pt").write_bytes(safe_pickle.encode(metadata.to_dict(), "it"))
    assert OptimizerMetadata.from_dict(torch.load(tmp_path / "state.pt", weights_only=True)) == metadata
