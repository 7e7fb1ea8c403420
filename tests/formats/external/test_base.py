"""The helpers that the readers of external checkpoints share."""

import pytest
import torch

from tests.support.stored import file_set_of
from trainer_fsdp_fix import DamagedCheckpointError
from trainer_fsdp_fix.formats.external.base import StoredPart, join_parts, require_files
from trainer_fsdp_fix.formats.safetensors_file import TensorInFile
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import TensorSpec

SPEC = TensorSpec(torch.float32, (2, 3))


def part(start, stop, path="file", skip=0, dtype=torch.float32):
    return StoredPart(Region(start, stop), path, TensorInFile(TensorSpec(dtype, (4,)), 0), skip)


def test_parts_are_sorted_and_replicas_and_empty_ones_are_dropped():
    joined = join_parts("weight", SPEC, [part(4, 6, "b"), part(0, 4, "a"), part(0, 4, "replica"), part(4, 4, "empty")])
    assert [(extent.series.region, extent.file) for extent in joined.extents] == [((0, 4), "replica"), ((4, 6), "b")]


@pytest.mark.parametrize(
    "second",
    [part(5, 6), part(3, 6), part(4, 7), part(4, 6, skip=3), part(4, 6, dtype=torch.int32)],
    ids=["gap", "overlap", "too long", "past its source", "another type"],
)
def test_parts_that_do_not_make_the_tensor_are_damaged(second):
    with pytest.raises(DamagedCheckpointError, match="parts of weight do not cover it once"):
        join_parts("weight", SPEC, [part(0, 4), second])


def test_the_first_missing_and_empty_files_are_named(tmp_path):
    (tmp_path / "a").write_text("there")
    (tmp_path / "b").touch()
    with pytest.raises(DamagedCheckpointError, match=r"^b is empty; c is missing; .*e is missing, and 2 more files"):
        require_files(file_set_of(tmp_path), list("abcdefg"))
