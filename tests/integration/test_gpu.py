"""What only CUDA has. `make test-gpu` runs these, and with them the other tests that are marked `gpu`."""

import functools

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import TrainerCallback

from tests.support import models
from tests.support.device import ON_GPU, join_ranks
from tests.support.ranks import failure, run
from tests.support.training import (
    CrashError,
    assert_close,
    assert_opens,
    assert_same,
    check_exact_resume,
    train,
    trained,
)
from trainer_fsdp_fix.checkpoint.save.snapshot import SnapshotBuffers
from trainer_fsdp_fix.distributed.registry import job_ranks
from trainer_fsdp_fix.hf.fallback.smoke_test import check_collective
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import LocalShard, TensorKey, TensorSpec

pytestmark = [pytest.mark.gpu, pytest.mark.training, pytest.mark.skipif(not ON_GPU, reason="needs TEST_DEVICE=cuda")]

WITH_DROPOUT = functools.partial(models.llama, dropout=0.3)
OFFLOAD = {"fsdp_config": {"offload_params": True, "cpu_offload": True}}
CYCLES_A_SECOND = 2_000_000_000


def test_a_snapshot_is_pinned_and_waits_for_queued_work():
    def job():
        tensor, snapshots = torch.zeros(1 << 26, device="cuda"), SnapshotBuffers()
        shard = LocalShard(TensorKey("model", "w"), TensorSpec.of(tensor), Region.whole(tensor.numel()), tensor)
        snapshots.take("model", [shard])  # Pinning the buffer may itself wait for the GPU.
        tensor.add_(1)
        torch.cuda._sleep(CYCLES_A_SECOND // 4)
        tensor.add_(1)
        (copy,) = snapshots.take("model", [shard])
        tensor.zero_()
        return copy.data.is_pinned(), bool(copy.data.eq(2).all())

    assert run(job, 1) == [(True, True)]


@pytest.mark.parametrize("backend", ["fsdp1", "fsdp2", "zero2", "zero3"])
def test_fp16_resumes_exactly_with_its_loss_scale(tmp_path, backend):
    whole = check_exact_resume(tmp_path, backend, model=WITH_DROPOUT, fp16=True)
    assert whole[0].state["scaler"] or whole[0].state["loss scaler"]["cur_scale"]
    assert_opens(tmp_path / "whole/checkpoint-6", whole[0].logits, tolerance=0.01)


@pytest.mark.parametrize(
    ("backend", "options"), [("fsdp1", OFFLOAD), ("fsdp2", OFFLOAD), ("zero2_offload", {}), ("zero3_offload", {})]
)
def test_offloaded_state_resumes_exactly_and_the_layout_check_changes_nothing(tmp_path, backend, options):
    class AssertsOffload(TrainerCallback):
        def on_train_end(self, args, state, control, optimizer, **kwargs):
            by_param = optimizer.state.values()
            assert {slots["exp_avg"].device.type for slots in by_param if slots} == {"cpu"}

    options = {"model": WITH_DROPOUT, "bf16": True, "given": {"callbacks": [AssertsOffload()]}, **options}
    whole = check_exact_resume(tmp_path, backend, **options)
    assert_opens(tmp_path / "whole/checkpoint-6", whole[0].logits, tolerance=0.03)
    assert_same(trained(tmp_path / "unchecked", backend, safe={"check_layout": False}, **options), whole, resumed_at=0)


@pytest.mark.parametrize("backend", ["fsdp1", "fsdp2", "zero2", "zero3"])
def test_a_save_waits_for_an_update_that_is_still_queued(tmp_path, backend):
    """The CPU runs ahead of the GPU, so a save may begin before the kernels of its step have."""

    def delay_updates(trainer):
        def delay(optimizer, args, kwargs):
            torch.cuda._sleep(CYCLES_A_SECOND // 4)

        register_optimizer_step_pre_hook(delay)

    options = {"before": delay_updates, "logging_strategy": "no", "safe": {"async_save": True}}
    whole = trained(tmp_path / "whole", backend, **options)
    assert_opens(tmp_path / "whole/checkpoint-6", whole[0].logits)
    assert_close(trained(tmp_path / "moved", "single", resume=tmp_path / "whole/checkpoint-3"), whole, tolerance=1e-4)


@pytest.mark.parametrize("backend", ["fsdp2", "zero3"])
def test_a_first_save_after_an_error_goes_ahead_beside_a_busy_stream(tmp_path, backend):
    class FailsBehindAKernel(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 2:
                torch.cuda._sleep(100 * CYCLES_A_SECOND)  # Longer than `timeout`, as a stuck collective would be.
                raise CrashError

    failing = {"safe": {"save_on_error": True, "timeout": 20}, "given": {"callbacks": [FailsBehindAKernel()]}}
    assert failure(lambda: train(tmp_path / "out", backend, **failing)).startswith("CrashError")
    assert_same(trained(tmp_path / "out", backend, resume=True), trained(tmp_path / "whole", backend), resumed_at=2)


def test_training_talks_over_nccl_and_checkpoints_beside_it():
    def job():
        join_ranks()
        ranks = job_ranks(60)
        check_collective(torch.device("cuda", torch.cuda.current_device()), ranks)
        return torch.distributed.get_backend(), ranks.gather("rank", ranks.rank)

    assert run(job) == [("nccl", [0, 1])] * 2
