"""Pins the private functions of torch that lazy clones rest on."""

import numpy as np
import pytest
import torch

from trainer_fsdp_fix.backends.copy_on_write import lazy_clones, unshare

pytestmark = pytest.mark.core


def test_a_clone_of_a_view_keeps_its_values_through_any_write():
    flat = torch.arange(6.0)
    first, second = lazy_clones([flat[:2], flat[2:]])
    flat.data.mul_(2)
    flat.numpy()[3] = -1
    assert (first.tolist(), second.tolist(), flat.tolist()) == ([0, 1], [2, 3, 4, 5], [0, 2, 4, -1, 8, 10])


def test_a_tensor_stays_where_it_is_once_its_clones_are_gone():
    live = torch.zeros(1000)
    address = live.data_ptr()
    assert lazy_clones([live]) and torch._C._is_cow_tensor(live)
    unshare([live])
    assert not torch._C._is_cow_tensor(live) and live.data_ptr() == address


def test_memory_of_another_library_has_no_clone():
    assert lazy_clones([torch.zeros(2), torch.from_numpy(np.zeros(2))]) is None
