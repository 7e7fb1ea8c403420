"""What matters on CUDA above all. `make test-gpu` runs these there, and `make test` runs them on CPU ranks."""

import functools

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import TrainerCallback

from tests.support import models
from tests.support.backends import zero_config
from tests.support.device import DEVICE, ON_GPU, collective_library, join_ranks, keep_the_device_busy
from tests.support.ranks import failure, run
from tests.support.training import assert_opens, assert_same, check_exact_resume, reference, train, trained
from trainer_fsdp_fix.checkpoint.save.snapshot import Overlap, Snapshots
from trainer_fsdp_fix.checkpoint.save.writes import TensorWrite, whole_shard
from trainer_fsdp_fix.distributed.registry import job_ranks
from trainer_fsdp_fix.hf.fallback.smoke_test import check_collective
from trainer_fsdp_fix.sharding.shard import TensorKey

pytestmark = [pytest.mark.gpu, pytest.mark.training]

WITH_DROPOUT = functools.partial(models.llama, dropout=0.3)
OFFLOAD = {"fsdp_config": {"offload_params": True, "cpu_offload": True}}


def on_gpus_only(*values, why):
    return pytest.param(*values, marks=pytest.mark.skipif(not ON_GPU, reason=why))


@pytest.mark.parametrize("is_late", [False, True])
def test_a_snapshot_waits_for_queued_work_and_takes_nothing_later(is_late):
    def job():
        tensor, snapshots = torch.zeros(1 << 22, device=DEVICE), Snapshots()
        write = TensorWrite("w", [whole_shard(TensorKey("optimizer", "w"), tensor)], is_optimizer_state=True)
        for _ in range(2):  # The first time, pinning the buffer may itself wait for the GPU.
            snapshots.begin(Overlap(optimizer=is_late))
            keep_the_device_busy(0.1)
            tensor.fill_(2)
            (copy,) = snapshots.of(write).shards
            was_left = not copy.data.any()
            tensor.data.zero_()
            snapshots.finish()
            found = was_left, copy.data.is_pinned() if ON_GPU else None, bool(copy.data.eq(2).all())
            copy.data.zero_()
        return found

    assert run(job, 1) == [(is_late, ON_GPU or None, True)]


@pytest.mark.parametrize(
    "backend",
    ["fsdp2", *(on_gpus_only(name, why="no loss scale on most CPUs") for name in ("fsdp1", "zero2", "zero3"))],
)
def test_fp16_resumes_exactly_with_its_loss_scale(tmp_path, backend):
    def add_scaler(trainer):  # accelerate makes none on the CPU.
        if not ON_GPU:
            trainer.accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)

    whole = check_exact_resume(tmp_path, backend, model=WITH_DROPOUT, fp16=ON_GPU, before=add_scaler)
    assert whole[0].state["scaler"] or whole[0].state["loss scaler"]["cur_scale"]
    assert_opens(tmp_path / "whole/checkpoint-6", whole[0].logits, tolerance=0.01)


@pytest.mark.parametrize(
    "backend",
    [*(on_gpus_only(name, why="FSDP pins memory") for name in ("fsdp1", "fsdp2")), "zero3_offload"],
)
def test_offloaded_state_resumes_exactly(tmp_path, backend):
    class AssertsOffload(TrainerCallback):
        def on_train_end(self, args, state, control, optimizer, **kwargs):
            by_param = optimizer.state.values()
            assert {slots["exp_avg"].device.type for slots in by_param if slots} == {"cpu"}

    options = {"model": WITH_DROPOUT, "bf16": True, "given": {"callbacks": [AssertsOffload()]}}
    if backend.startswith("fsdp"):
        options |= OFFLOAD
    else:  # torch's AdamW spares a GPU machine the compiling of DeepSpeed's.
        options["deepspeed"] = zero_config(backend) | {"zero_force_ds_cpu_optimizer": False}
    whole = check_exact_resume(tmp_path, backend, **options)
    assert_opens(tmp_path / "whole/checkpoint-6", whole[0].logits, tolerance=0.03)


@pytest.mark.parametrize("backend", ["fsdp2", on_gpus_only("zero3", why="a CPU queues nothing")])
def test_a_save_waits_for_an_update_that_is_still_queued(tmp_path, backend):
    """The CPU runs ahead of the GPU, so a save may begin before the kernels of its step have."""

    def delay_updates(trainer):
        register_optimizer_step_pre_hook(lambda *_: keep_the_device_busy(0.1))

    whole = trained(tmp_path, backend, before=delay_updates, logging_strategy="no", max_steps=3)
    assert_opens(tmp_path / "checkpoint-3", whole[0].logits)


def test_a_first_save_after_an_error_goes_ahead_beside_a_busy_stream(tmp_path):
    class FailsBehindAKernel(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 2:
                keep_the_device_busy(30 if ON_GPU else 0)  # Longer than `timeout`, as a stuck collective would be.
                raise RuntimeError("a bad batch")

    failing = {"safe": {"save_on_error": True, "timeout": 20}, "given": {"callbacks": [FailsBehindAKernel()]}}
    assert failure(lambda: train(tmp_path / "out", "fsdp2", **failing)).startswith("RuntimeError: a bad batch")
    assert_same(trained(tmp_path / "out", "fsdp2", resume=True), reference(tmp_path / "whole", "fsdp2"), resumed_at=2)


def test_training_has_its_own_library_and_checkpoints_talk_beside_it():
    def job():
        join_ranks()
        ranks = job_ranks(60)
        check_collective(torch.empty(0, device=DEVICE).device, ranks)
        return collective_library(2) in torch.distributed.get_backend(), ranks.gather("rank", ranks.rank)

    assert run(job) == [(True, [0, 1])] * 2
