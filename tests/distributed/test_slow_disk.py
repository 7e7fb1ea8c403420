"""A rank whose disk is slower than the timeout is named in every rank's error, and no other failure blames a disk."""

import gc
import os
import re
import signal
import socket
import sys
import threading
import time

import pytest
import torch.distributed as dist

from tests.support.ranks import launch, rank, run
from tests.support.training import At, reference, train
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.registry import job_ranks, job_store
from trainer_fsdp_fix.storage import files
from trainer_fsdp_fix.storage.activity import current_work, working_on

TIMEOUT = 1.0
# Ranks that train reach their first collective further apart.
TRAINING_TIMEOUT = 2.0


def slow_open(suffix, seconds):
    """Delay the next `open` of a file whose name ends with `suffix`."""
    delays = [seconds]

    def hook(event, arguments):
        if event == "open" and str(arguments[0]).endswith(suffix) and delays:
            time.sleep(delays.pop())

    sys.addaudithook(hook)


def slow_fsync(seconds):
    """Make every `fsync` take `seconds`."""
    os.fsync = lambda _descriptor: time.sleep(seconds)


def write_slowly(path, seconds):
    """Create a file in `seconds`. It is not synced, which on a busy machine would add an unknown time."""
    slow_open(path.name, seconds)
    files.FileWriter(path, 0).close()


def connected():
    dist.init_process_group("gloo")
    dist.barrier()
    ranks = job_ranks(TIMEOUT)
    ranks.barrier("connect")
    return ranks


def assert_blames(outcomes, slow_rank, work):
    """Every rank's error names `slow_rank` and no other, with work that matches the pattern `work`."""
    cause = rf"rank {slow_rank} on {re.escape(socket.gethostname())} was still {work} when the other ranks had waited"
    for outcome in outcomes:
        assert re.match(rf"CheckpointError: could not [^:]+: {cause}", outcome.error or ""), outcome.error
        assert "Look at that disk, or raise `timeout`" in outcome.error
        assert "Every rank must call it" not in outcome.error


def assert_blames_no_disk(outcomes):
    for outcome in outcomes:
        assert "Every rank must call it" in (outcome.error or ""), outcome.error
        assert "was still" not in outcome.error


@pytest.mark.training
@pytest.mark.parametrize(("async_save", "slow_rank"), [(False, 1), (True, 0)], ids=["blocking", "background"])
def test_a_save_names_the_file_that_hangs(tmp_path, async_save, slow_rank):
    name = f"optimizer/rank-0000{slow_rank}.safetensors"
    arm = At(2, lambda _: rank() == slow_rank and slow_open(name, 1.4 * TRAINING_TIMEOUT))
    safe = {"timeout": TRAINING_TIMEOUT, "async_save": async_save}
    outcomes = launch(lambda: train(tmp_path, "fsdp2", safe=safe, given={"callbacks": [arm]}))
    assert_blames(outcomes, slow_rank, rf"writing \S+/checkpoint-3/{name}")


@pytest.mark.training
def test_a_load_names_the_file_that_hangs(tmp_path):
    reference(tmp_path, "fsdp2")
    name = "checkpoint-6/optimizer/rank-00001.safetensors"

    def job():
        if rank() == 1:
            slow_open(name, 1.4 * TRAINING_TIMEOUT)
        train(tmp_path, "fsdp2", resume=True, safe={"timeout": TRAINING_TIMEOUT})

    assert_blames(launch(job), 1, re.escape(f"reading {tmp_path / name}"))


def test_many_slow_syncs_are_blamed_and_a_rank_that_was_slow_but_in_time_is_not(tmp_path):
    def job():
        with connected().together("save"):
            if rank() == 1:
                write_slowly(tmp_path / "in-time", 0.65 * TIMEOUT)
            if rank() == 2:
                slow_fsync(0.1 * TIMEOUT)
                for number in range(18):
                    files.write_file(tmp_path / f"part-{number}", b"data")

    assert_blames(launch(job, 3), 2, r"(syncing|writing) \S+/part-\d+")


def test_a_disk_is_blamed_before_the_first_collective_but_not_after_a_restart(tmp_path):
    def attempt(is_first):
        ranks = Ranks(rank(), 2, dist.FileStore(str(tmp_path / "store"), -1), TIMEOUT)
        with ranks.together("save"):
            if rank() == 1:
                if is_first:
                    threading.Timer(1.4 * TIMEOUT, os._exit, [0]).start()
                    write_slowly(tmp_path / "file", 60)
                os._exit(0)

    assert_blames(launch(lambda: attempt(True))[:1], 1, r"writing \S+/file")
    assert_blames_no_disk(launch(lambda: attempt(False))[:1])


def test_a_delay_that_ended_in_time_is_not_blamed_when_a_rank_never_comes(tmp_path):
    def job():
        ranks = connected()
        with ranks.together("save"):
            if rank() == 1:
                write_slowly(tmp_path / "first", 0.65 * TIMEOUT)
        if rank() == 1:
            time.sleep(2 * TIMEOUT)
            return
        with ranks.together("save again"):
            write_slowly(tmp_path / "second", 0.65 * TIMEOUT)

    outcomes = launch(job)
    assert "could not save again" in outcomes[0].error
    assert_blames_no_disk(outcomes[:1])


def test_a_crash_is_not_blamed_on_a_disk_that_is_busy(tmp_path):
    def job():
        with connected().together("save"):
            if rank() == 0:
                write_slowly(tmp_path / "file", 0.7 * TIMEOUT)
            else:
                os._exit(0)

    assert_blames_no_disk(launch(job)[:1])


def test_a_frozen_store_costs_a_bounded_wait():
    def job():
        ranks = connected()
        frozen = ranks.broadcast("pid", os.getpid())
        if rank() == 0:  # It holds the store.
            time.sleep(30)
        os.kill(frozen, signal.SIGSTOP)
        try:
            with ranks.together("save"):
                pass
        finally:
            os.kill(frozen, signal.SIGKILL)

    assert_blames_no_disk(launch(job, timeout=10)[1:])


def test_healthy_blocks_post_nothing_and_share_one_thread_that_ends_with_the_job(tmp_path):
    def watchdogs():
        return sum("watchdog" in thread.name for thread in threading.enumerate())

    def job():
        ranks = connected()
        keys = job_store("test").num_keys()
        for _ in range(3):
            with ranks.together("save"), ranks.together("save a part"):
                write_slowly(tmp_path / str(rank()), 0.05 * TIMEOUT)
        assert (watchdogs(), job_store("test").num_keys()) == (1, keys)
        ranks.barrier("counted")
        del ranks
        dist.destroy_process_group()
        gc.collect()
        assert watchdogs() == 0

    run(job, timeout=20)


def test_a_fork_during_a_slow_write_inherits_no_work_and_leaves_the_parent_watched(tmp_path):
    def job():
        with connected().together("save"), working_on("writing", tmp_path / "file"):
            if (child := os.fork()) == 0:
                os._exit(current_work() is not None)
            assert os.waitpid(child, 0)[1] == 0
            if rank() == 1:
                time.sleep(1.3 * TIMEOUT)

    assert_blames(launch(job, timeout=20), 1, r"writing \S+/file")
