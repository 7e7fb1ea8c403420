"""Splitting a model into files."""

import json

import torch
from hypothesis import given
from hypothesis import strategies as st

from trainer_fsdp_fix.checkpoint.save.writes import SliceEntry
from trainer_fsdp_fix.hf.weights.hub_files import split_into_files
from trainer_fsdp_fix.sharding.shard import TensorKey, TensorSpec


@given(st.lists(st.integers(1, 9), min_size=1, max_size=8), st.integers(1, 30), st.sets(st.integers(0, 7)))
def test_files_keep_to_the_limit_and_the_index_finds_every_tensor(sizes, limit, frozen):
    entries = [
        SliceEntry.whole(str(n), TensorSpec(torch.uint8, (size,)), TensorKey("model", str(n)))
        for n, size in enumerate(sizes)
    ]
    apart = set(map(str, frozen))
    files, indexes = split_into_files(entries, limit, apart)
    assert sorted(name for file in files for name in file.specs) == [entry.name for entry in entries]
    for file in files:
        assert len(file.entries) == 1 or sum(spec.nbytes for spec in file.specs.values()) <= limit
        assert file.sources <= apart or file.sources.isdisjoint(apart)
    if len(files) == 1:
        assert (files[0].path, indexes) == ("model.safetensors", {})
    else:
        index = json.loads(indexes["model.safetensors.index.json"])
        assert index["weight_map"] == {name: file.path for file in files for name in file.specs}
        assert index["metadata"]["total_size"] == sum(sizes)
