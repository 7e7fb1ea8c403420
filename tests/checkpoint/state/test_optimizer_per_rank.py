"""Optimizers that have both element-wise slots and others."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support import models
from tests.support.held_writes import holding_back_writes
from tests.support.ranks import rank, run
from tests.support.training import At, assert_opens, assert_same, check_exact_resume, train, trained
from trainer_fsdp_fix.backends.dtensor import local
from trainer_fsdp_fix.formats import manifest

pytestmark = pytest.mark.training


class Mixed(torch.optim.Optimizer):
    """Has a momentum, and a history of the local gradient's size. With `uneven`, rank 1's momentum is in fp64."""

    def __init__(self, params, lr, uneven=False):
        super().__init__(params, {"lr": lr})
        self.dtype = torch.float64 if uneven and rank() else None

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is None:
                    continue
                state = self.state[param]
                if not state:
                    state.update(momentum=torch.zeros_like(param, dtype=self.dtype), history=torch.ones(1, 2, 3))
                momentum, history = local(state["momentum"]), state["history"]
                history.mul_(0.5).add_(local(param.grad).norm() + momentum.sum().abs())
                momentum.mul_(0.9).add_(local(param.grad) + 1e-3)  # That changes a flat buffer's padding too.
                local(param).sub_(group["lr"] * momentum / history.mean())


def mixed(**settings):
    return {"optimizer_cls_and_kwargs": (Mixed, {"lr": 0.1, **settings})}


def odd_llama():
    return models.llama(hidden_size=13, head_dim=6, num_attention_heads=1)


def stored_as(checkpoint):
    """The slots that are stored as shards, and the shapes of the tensors that rank 0 has in a file of its own."""
    own = load_file(checkpoint / "optimizer/rank-00000.own.safetensors")
    return {key.slot for key in manifest.read(checkpoint).tensors if key.slot}, {one.shape for one in own.values()}


@pytest.mark.parametrize("backend", [pytest.param("fsdp2", marks=pytest.mark.core), "fsdp1", "ddp", "zero3"])
@pytest.mark.slow_cases("fsdp1", "ddp")
def test_each_slot_is_stored_where_it_fits_from_a_snapshot(tmp_path, backend):
    whole = run(
        lambda: train(tmp_path, backend, given=mixed() | {"callbacks": [holding_back_writes(tmp_path, until=5)]})
    )
    assert stored_as(tmp_path / "checkpoint-3") == ({"momentum"}, {(1, 2, 3)})
    assert_same(trained(tmp_path, backend, resume=tmp_path / "checkpoint-3", given=mixed()), whole, resumed_at=3)
    assert_opens(tmp_path / "checkpoint-6", whole[0].logits)


def test_a_slot_whose_type_differs_by_rank_is_stored_per_rank(tmp_path):
    check_exact_resume(tmp_path, "fsdp2", given=mixed(uneven=True))
    assert stored_as(tmp_path / "whole/checkpoint-3")[0] == set()


def test_the_padding_of_a_flat_buffer_is_kept(tmp_path):
    check_exact_resume(tmp_path, "fsdp1-flat", model=odd_llama, given=mixed())


def test_a_rank_reads_its_tensors_from_another_disk(disks):
    def job(resume):
        return train(disks.here(), "fsdp2", given=mixed(), resume=resume and disks.here() / resume, safe={"copies": 1})

    whole = run(lambda: job(None), **disks.on(0, 1))
    assert_same(run(lambda: job("checkpoint-3"), **disks.on(1, 0)), whole, resumed_at=3)


def test_a_nan_in_a_ranks_own_tensors_marks_the_checkpoint(tmp_path):
    def spoil(trainer):
        def action(_):
            next(iter(trainer.optimizer.state.values()))["history"].fill_(torch.nan)

        trainer.add_callback(At(3, action))

    trained(tmp_path, "single", given=mixed(), before=spoil, max_steps=3)
    assert not manifest.read(tmp_path / "checkpoint-3").finite
