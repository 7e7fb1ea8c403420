"""Folders that the real torch.distributed.checkpoint wrote."""

import dataclasses

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex

from tests.support.stored import assert_holds, file_set_of, values_of
from trainer_fsdp_fix import DamagedCheckpointError, UnsupportedSetupError
from trainer_fsdp_fix.formats.external.dcp import read_optimizer, read_weights

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

WEIGHTS = {"a.weight": torch.arange(30.0).view(5, 6), "a.count": torch.tensor(3)}


class Chunking(dcp.DefaultSavePlanner):
    """Cuts each matrix along `dim`, as three ranks would, and writes the last chunk first."""

    def __init__(self, dim):
        super().__init__()
        self.dim, self.chunks = dim, {}

    def create_local_plan(self):
        plan = super().create_local_plan()
        self.plan = dataclasses.replace(plan, items=[part for item in plan.items for part in self.cut(item)][::-1])
        return self.plan

    def cut(self, item):
        if item.tensor_data is None or len(item.tensor_data.size) != 2:
            yield item
            return
        corner = [0, 0]
        for chunk in self.state_dict[item.index.fqn].chunk(3, self.dim):
            index = MetadataIndex(item.index.fqn, corner)
            data = dataclasses.replace(item.tensor_data, chunk=ChunkStorageMetadata(index.offset, chunk.shape))
            self.chunks[index] = chunk.clone()
            yield dataclasses.replace(item, index=index, type=type(item.type).SHARD, tensor_data=data)
            corner[self.dim] += chunk.shape[self.dim]

    def lookup_object(self, index):
        return self.chunks[index] if index in self.chunks else super().lookup_object(index)


def save(root, state, dim=0):
    dcp.save(state, checkpoint_id=root / "saved", planner=Chunking(dim))
    return file_set_of(root)


def test_chunks_of_rows_make_whole_weights(tmp_path):
    weights = read_weights(save(tmp_path, {"model": WEIGHTS}), "saved")
    assert len(weights.tensors["a.weight"].extents) == 3
    assert_holds(tmp_path, weights.tensors, WEIGHTS)


def test_chunks_of_columns_are_refused(tmp_path):
    with pytest.raises(UnsupportedSetupError, match=r"a\.weight is cut along another dimension"):
        read_weights(save(tmp_path, {"model": WEIGHTS}, dim=1), "saved")


def test_extra_state_gets_its_nesting_back(tmp_path):
    extra = {"name": "x", "history": [{"mean": torch.ones(2)}, 7]}
    weights = read_weights(save(tmp_path, {"model": {**WEIGHTS, "a._extra_state": extra}}), "saved")
    assert weights.tensors.keys() == WEIGHTS.keys()
    assert values_of(tmp_path, weights.extra_state["a."]["history"][0].pop("mean")).tolist() == [1, 1]
    assert weights.extra_state == {"a.": {"name": "x", "history": [{}, 7]}}


def test_an_optimizer_with_more_than_ten_groups(tmp_path):
    params = [torch.nn.Parameter(torch.zeros(3, 2)) for _ in range(11)]
    optimizer = torch.optim.AdamW([{"params": [param], "lr": index / 10} for index, param in enumerate(params)])
    for index, param in enumerate(params):
        param.grad = torch.arange(6.0).view(3, 2) + index
    optimizer.step()
    stored = read_optimizer(save(tmp_path, {"optimizer": optimizer.state_dict()}), "saved")
    assert stored.groups == optimizer.state_dict()["param_groups"]
    for index, param in enumerate(params):
        assert stored.state[index].pop("step") == optimizer.state[param].pop("step") == 1
        assert_holds(tmp_path, stored.state[index], optimizer.state[param])


@pytest.mark.parametrize("lost", [".metadata", "__0_0.distcp"])
def test_a_lost_file_is_named(tmp_path, lost):
    save(tmp_path, {"model": WEIGHTS})
    (tmp_path / "saved" / lost).unlink()
    with pytest.raises(DamagedCheckpointError, match=f"saved/{lost} is missing"):
        read_weights(file_set_of(tmp_path), "saved")
