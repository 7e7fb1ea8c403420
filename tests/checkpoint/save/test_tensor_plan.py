"""Which rank writes which file, and whose shards it needs."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainer_fsdp_fix.checkpoint.save.coverage import Coverage
from trainer_fsdp_fix.checkpoint.save.file_parts import deal_files
from trainer_fsdp_fix.checkpoint.save.tensor_plan import assign_files, requests_for
from trainer_fsdp_fix.checkpoint.save.writes import SliceEntry, TensorFile, TensorWrite
from trainer_fsdp_fix.formats.stored_tensor import extents_cover
from trainer_fsdp_fix.sharding.coverage import solve
from trainer_fsdp_fix.sharding.region import Region, covers_once
from trainer_fsdp_fix.sharding.shard import TensorKey, TensorSpec


def evenly_sharded(sizes, ranks):
    specs = {TensorKey("model", f"w{n}"): TensorSpec(torch.float32, (size,)) for n, size in enumerate(sizes)}
    regions = [[Region.even_share(size, rank, ranks) for rank in range(ranks)] for size in sizes]
    return Coverage(specs, solve(specs, np.array(regions))[0], {})


@given(st.lists(st.integers(1, 20), min_size=1, max_size=5), st.integers(1, 5), st.integers(0, 5))
def test_each_file_has_one_writer_and_each_tensor_is_stored_once(sizes, ranks, public):
    coverage = evenly_sharded(sizes, ranks)
    files = [TensorFile.of(key.name, [SliceEntry.whole(key.name, spec, key)]) for key, spec in coverage.specs.items()]
    write = TensorWrite("model", (), files[:public], "rank-*")
    dealt = deal_files(write.files, coverage, range(min(ranks, 2)), dict.fromkeys(range(ranks), "host"))
    plans = [assign_files(write, coverage, rank, dealt) for rank in range(ranks)]
    written = [file for mine, _ in plans for file in mine]
    assert len({file.path for file in written}) == len(written)
    assert sum(entry.spec.numel for file in written for entry in file.entries) == sum(sizes)
    for _, stored in plans:
        assert stored == plans[0][1]
        assert all(extents_cover(stored[key].extents, spec) for key, spec in coverage.specs.items())


@given(st.integers(1, 30), st.integers(1, 6))
def test_a_writer_asks_for_each_byte_once_from_the_rank_that_holds_it(size, ranks):
    coverage = evenly_sharded([size], ranks)
    ((key, spec),) = coverage.specs.items()
    requests = list(requests_for(SliceEntry.whole("w", spec, key), coverage, {}, rank=0))
    assert covers_once([region for _, _, region in requests], spec.nbytes)
    assert all(Region.even_share(size, supplier, ranks).scale(4).contains(region) for supplier, _, region in requests)


def test_a_file_in_another_precision_does_not_count_as_the_stored_tensor():
    coverage = evenly_sharded([6], 2)
    ((key, spec),) = coverage.specs.items()
    rounded = TensorFile.of("model.safetensors", [SliceEntry.whole("w", spec._replace(dtype=torch.bfloat16), key)])
    files, stored = assign_files(TensorWrite("model", (), [rounded], "rank-*"), coverage, 0, {rounded.path: [0]})
    assert [file.path for file in files] == ["model.safetensors", "rank-00000"]
    assert [extent.file for extent in stored[key].extents] == ["rank-*"]
