"""`Tile`, and the reading of one layout from another, against the indexing of real tensors."""

import itertools
import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import LocalShard, TensorKey, TensorSpec
from trainer_fsdp_fix.sharding.tile import Tile, end_to_end, is_tiling

SHAPES = st.lists(st.integers(1, 7), min_size=1, max_size=3)


def regions_in(numel):
    return st.lists(st.integers(0, numel), min_size=2, max_size=2).map(lambda ends: Region(*sorted(ends)))


@st.composite
def tilings(draw, shape):
    """Each tile of a cut that may be uneven and packed, with the positions that `torch.chunk` gives it."""
    dim, groups, parts = draw(st.integers(0, len(shape) - 1)), draw(st.integers(1, 3)), draw(st.integers(1, 4))
    positions, step, found = torch.arange(math.prod(shape)).view(shape), math.prod(shape[dim + 1 :]), {}
    for index in range(parts):
        kept = [
            one[index] for group in torch.arange(shape[dim]).chunk(groups) if len(one := group.chunk(parts)) > index
        ]
        if kept:
            tile = Tile.of(shape[dim] * step, (Region.at(int(one[0]), len(one)).scale(step) for one in kept))
            found[tile] = positions.index_select(dim, torch.cat(kept)).flatten()
    return found


@given(st.data(), SHAPES)
def test_a_tile_gathers_scatters_and_counts_the_elements_that_indexing_gives(data, shape):
    numel = math.prod(shape)
    band = data.draw(regions_in(numel))
    for tile, positions in data.draw(tilings(shape)).items():
        inside = positions[(positions >= band.start) & (positions < band.stop)]
        assert torch.equal(positions[tile.part_in(band).slice], inside)
        assert torch.equal(tile.gather(band, torch.arange(numel)[band.slice]), inside)
        assert tile.band_of(tile.part_in(band)) == ((inside[0], inside[-1] + 1) if len(inside) else (0, 0))
        assert len(list(tile.runs_in(band))) <= 3 * len(tile.columns)
        target = torch.full((numel,), -1)
        tile.scatter(band, target[band.slice], inside)
        assert torch.equal(target, torch.full((numel,), -1).index_copy(0, inside, inside))


@given(st.data(), SHAPES)
def test_the_tiles_of_a_cut_cover_the_tensor_and_fewer_or_more_do_not(data, shape):
    numel, tiles = math.prod(shape), data.draw(tilings(shape))
    assert is_tiling(list(tiles), numel)
    assert not is_tiling([*tiles, next(iter(tiles))], numel)
    assert len(tiles) == 1 or not is_tiling(list(tiles)[1:], numel)
    assert [place.numel for place in end_to_end(list(tiles), numel).values()] == list(map(len, tiles.values()))
    assert not any(first.may_overlap(second) for first, second in itertools.combinations(tiles, 2))


@given(st.data(), SHAPES)
def test_a_shard_of_any_tile_is_filled_from_the_tiles_of_any_other_cut(data, shape):
    stored, whole = data.draw(tilings(shape)), torch.arange(math.prod(shape)).view(shape)
    for tile, positions in data.draw(tilings(shape)).items():
        region = data.draw(regions_in(len(positions)))
        memory = torch.full((2 * region.numel,), -1.0)[:: data.draw(st.integers(1, 2))][: region.numel]
        shard = LocalShard(TensorKey("model", "w"), TensorSpec.of(whole), region, memory, tile=tile)
        for other, values in stored.items():
            for part in other.part_in(shard.band).chunks(data.draw(st.integers(1, 50))):
                shard.write_from(other, part, values[part.slice])
        assert memory.tolist() == shard.part_of(whole).tolist() == positions[region.slice].tolist()


@given(st.data(), st.lists(st.integers(1, 7), min_size=2, max_size=2))
def test_a_tile_of_a_transposed_tensor(data, shape):
    numel = math.prod(shape)
    whole = torch.arange(numel).view(shape).t().contiguous().t()
    for tile, positions in data.draw(tilings(shape)).items():
        region, spec = data.draw(regions_in(len(positions))), TensorSpec.of(whole)
        shard = LocalShard(TensorKey("model", "w"), spec, region, torch.empty(region.numel), tile=tile)
        assert torch.equal(shard.part_of(whole), positions[region.slice])
        target = LocalShard(shard.key, spec, Region.whole(numel), torch.full_like(whole, -1))
        target.write_from(tile, region, positions[region.slice])
        written = target.data.reshape(-1)
        assert written[written >= 0].tolist() == (written >= 0).nonzero().view(-1).tolist()
        assert torch.equal(written[written >= 0], positions[region.slice])
