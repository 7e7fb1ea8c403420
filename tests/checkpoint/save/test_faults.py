"""Failing disks and dead ranks."""

import errno
import os
import shutil
import socket
import sys
import time

import pytest

from tests import soak
from tests.support.ranks import can_mount, failure, launch, make_read_only, mount, node, rank, run
from tests.support.training import At, CrashAfter, assert_same, names_in, reference, train

pytestmark = pytest.mark.training

needs_mounts = pytest.mark.skipif(not can_mount(), reason="needs mount namespaces")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, reference(folder, "fsdp2", save_steps=2)


def fill_disk(disks):
    (disks.here() / "filler").write_bytes(bytes(shutil.disk_usage(disks.here()).free - 8192))


def break_writes(_):
    def fail(event, arguments):
        if event == "open" and str(arguments[0]).endswith(".safetensors"):
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    sys.addaudithook(fail)


@needs_mounts
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (fill_disk, "No space left on device"),
        (lambda disks: make_read_only(disks.here()), "Read-only file system"),
        (break_writes, "Input/output error"),
    ],
    ids=["full", "read-only", "io"],
)
@pytest.mark.parametrize("async_save", [False, True])
@pytest.mark.slow_cases("True-read-only", "False-io", "False-full")
def test_one_nodes_disk_fails(disks, saved, fault, cause, async_save):
    def job():
        if node() == 1 and fault is fill_disk:
            mount("none", disks.here(), "tmpfs", data="size=1m")

        def arm(trainer):
            trainer.add_callback(
                At(6, lambda _: (trainer._fsdp_safe.context.manager.wait(), node() == 1 and fault(disks)))
            )

        return train(disks.here(), "fsdp2", before=arm, safe={"async_save": async_save})

    error = failure(job, timeout=40, **disks.on(0, 1))
    assert f"CheckpointError: could not write checkpoint-6: rank 1 on {socket.gethostname()}" in error
    assert cause in error
    assert "checkpoint-3 is intact" in error
    assert names_in(disks[0]) == ["checkpoint-3"]
    assert_same(run(lambda: train(disks.here(), "fsdp2", resume=True), **disks.on(0, 1)), saved[1], resumed_at=3)


@needs_mounts
def test_a_node_that_cannot_write_is_found_before_step_1(disks):
    def job():
        (disks.here() / "out").mkdir()
        if node() == 1:
            make_read_only(disks.here())
        train(disks.here() / "out", "fsdp2", given={"callbacks": [CrashAfter(0)]})

    error = failure(job, **disks.on(0, 1))
    assert "could not start training: rank 1" in error
    assert "Read-only file system" in error


@needs_mounts
def test_a_warning_before_step_1_if_the_space_will_not_last(disks):
    def job():
        mount("none", disks.here(), "tmpfs", data=f"size={'1m' if node() else '100m'}")
        return train(disks.here(), "fsdp2", stop=1, max_steps=300).warnings

    assert [
        sum("will not last: 100 checkpoints" in text for text in texts) for texts in run(job, **disks.on(0, 1))
    ] == [0, 1]


def test_a_rank_that_never_comes_to_a_save_costs_a_bounded_wait(tmp_path):
    stall = At(3, lambda _: rank() and (time.sleep(6), os._exit(1)))
    outcome = launch(
        lambda: train(tmp_path, "fsdp2", logging_steps=9, safe={"timeout": 4}, given={"callbacks": [stall]})
    )[0]
    assert "Every rank must call it" in outcome.error
    assert "within 4 s" in outcome.error


@pytest.mark.slow
def test_random_kills(tmp_path):
    assert sum(faults["kills"] for faults in soak.soak(tmp_path, kills=5, seed=1, per_run=3).values()) == 5
