"""Tracing conversions on meta tensors."""

import pytest
import torch

from trainer_fsdp_fix.hf.weights.tracing import group_by_shared_sources, trace
from trainer_fsdp_fix.sharding.region import Region

INPUTS = {name: torch.empty(4, 3, device="meta") for name in "abc"}
A, B, C = INPUTS.values()


@pytest.mark.parametrize(
    ("convert", "sources", "region"),
    [
        (lambda: A, "a", Region(0, 12)),
        (lambda: B.chunk(2)[1].clone(), "b", Region(6, 12)),
        (lambda: A.T.contiguous(), "a", None),
        (lambda: A.T.contiguous().view(-1), "a", None),
        (lambda: A.half(), "a", None),
        (lambda: torch.cat([A, 2 * C]), "ac", None),
    ],
    ids=["renamed", "sliced", "transposed", "transposed and flattened", "cast", "fused"],
)
def test_only_an_unchanged_part_counts_as_a_region(convert, sources, region):
    found = trace(lambda: {"result": convert()}, INPUTS)["result"]
    assert (found.sources, found.region, found.spec.shape) == (set(sources), region, convert().shape)


def test_a_result_with_two_sources_joins_their_groups():
    provenances = trace(lambda: {"first": A[0], "apart": B, "third": C[0], "both": A + C}, INPUTS)
    assert [set(group) for group in group_by_shared_sources(provenances)] == [{"first", "third", "both"}, {"apart"}]
