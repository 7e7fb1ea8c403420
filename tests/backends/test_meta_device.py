"""Giving memory to a model on the meta device."""

import torch

from tests.support.toy_model import Toy, step
from trainer_fsdp_fix.backends.meta_device import materialise


def test_ties_and_an_optimizer_that_was_made_before_still_work():
    with torch.device("meta"):
        model = Toy()
    optimizer, reference = torch.optim.SGD(model.parameters(), lr=0.1), Toy()
    model.shift = torch.ones(3)
    memory = model.shift.data_ptr()
    materialise(model)
    assert model.shift.data_ptr() == memory
    assert model.head.weight is model.embed.weight
    model.load_state_dict(reference.state_dict())
    step(model, optimizer)
    step(reference, torch.optim.SGD(reference.parameters(), lr=0.1))
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
