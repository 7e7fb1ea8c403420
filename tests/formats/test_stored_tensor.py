"""Extents: which files hold which elements."""

import torch

from trainer_fsdp_fix.formats.safetensors_file import TensorInFile
from trainer_fsdp_fix.formats.stored_tensor import Extent, extents_cover
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.series import ShardSeries
from trainer_fsdp_fix.sharding.shard import TensorSpec

SPEC = TensorSpec(torch.float32, (2, 4))
EVEN = Extent(ShardSeries(Region(0, 3), range(4, 6)), "rank-*.safetensors", "weight")
REST = Extent(ShardSeries(Region(6, 8), range(6, 7)), "rank-*.safetensors", "weight")


def test_a_star_is_a_rank_only_in_our_own_files():
    assert EVEN.paths() == ["rank-00004.safetensors", "rank-00005.safetensors"]
    assert Extent(ShardSeries(Region(0, 8)), "a*b.bin", "weight", TensorInFile(SPEC, 0)).paths() == ["a*b.bin"]


def test_a_shift_moves_the_elements_and_not_the_files():
    assert EVEN.shift(10).series.region == Region(10, 16)
    assert EVEN.shift(10).paths() == EVEN.paths()


def test_extents_must_cover_a_tensor_once_and_in_order():
    assert extents_cover([EVEN, REST], SPEC)
    for extents in ([EVEN], [REST, EVEN], [EVEN, REST.shift(-1)], [EVEN, REST, REST.shift(2)]):
        assert not extents_cover(extents, SPEC)
