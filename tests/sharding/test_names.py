"""Names of items and parameters."""

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp.fully_sharded_data_parallel import FSDP_WRAPPED_MODULE

from trainer_fsdp_fix.sharding.names import is_optimizer, numbered, plain_name, prefix_of


@pytest.mark.parametrize(("index", "model", "prefix"), [(0, "model", ""), (12, "model_12", "model_12:")])
def test_numbered_items(index, model, prefix):
    assert (numbered("model", index), prefix_of(model)) == (model, prefix)
    assert is_optimizer(numbered("optimizer", index))
    assert not is_optimizer(model)


def test_torchs_wrappers_leave_no_trace_in_a_name():
    inner = torch.nn.Sequential(checkpoint_wrapper(torch.nn.Linear(2, 2)))
    model = torch.compile(torch.nn.ModuleDict({FSDP_WRAPPED_MODULE: inner}), backend="eager")
    assert [plain_name(name) for name, _ in model.named_parameters()] == ["0.weight", "0.bias"]


def test_an_index_stays_an_index():
    assert plain_name(3) == 3
