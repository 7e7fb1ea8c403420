"""The fingerprint of frozen weights. `weighted_sums` is what a GPU computes."""

import pytest
import torch

from trainer_fsdp_fix.sharding.fingerprint import fingerprint_of, weighted_sums


@pytest.mark.parametrize("of", [fingerprint_of, lambda tensors: weighted_sums(tensors).tolist()])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
@pytest.mark.parametrize("part", [slice(0, 8), slice(1, 8)])
def test_it_changes_with_a_value_a_sign_or_the_order(of, dtype, part):
    tensor, empty = torch.arange(1, 9).to(dtype)[part], torch.empty(0)
    edited = torch.arange(1, 9).to(dtype)[part]
    assert of([empty, edited]) == of([empty, tensor])
    edited[-1] += 1
    assert all(of([other]) != of([tensor]) for other in (edited, -tensor, tensor.flip(0)))
