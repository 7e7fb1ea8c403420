"""Damaged files, failing disks, dead ranks and signals."""

import errno
import os
import shutil
import signal
import socket
import sys
import time

import pytest

from tests import soak
from tests.support.faults import DAMAGES, flip_a_byte
from tests.support.ranks import can_mount, failure, launch, make_read_only, mount, node, rank, run
from tests.support.training import At, CrashAfter, assert_same, best_at, names_in, train, trained
from trainer_fsdp_fix.hf.compat import IS_V5

needs_mounts = pytest.mark.skipif(not can_mount(), reason="needs mount namespaces")
JIT = {"enable_jit_checkpoint": True} if IS_V5 else {"safe": {"enable_jit_checkpoint": True}}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, trained(folder, "fsdp2", save_steps=2)


@pytest.fixture
def out(tmp_path, saved):
    """Holds checkpoint-2 and checkpoint-4."""
    return shutil.copytree(saved[0], tmp_path / "out", ignore=shutil.ignore_patterns("checkpoint-6"))


@pytest.mark.parametrize(
    ("path", "damage"),
    [
        ("model.safetensors", "flip"),
        ("optimizer/rank-00001.safetensors", "truncate"),
        ("rng/rank-00001.pt", "delete"),
        ("fsdp_safe.json", "flip"),
        ("fsdp_safe.json", "delete"),
    ],
)
def test_damage_is_named_passed_over_and_kept(out, saved, path, damage):
    DAMAGES[damage](out / "checkpoint-4" / path)
    error = failure(lambda: train(out, "fsdp2", resume=out / "checkpoint-4"))
    assert error.startswith("DamagedCheckpointError")
    assert path in error
    assert "The newest good checkpoint is checkpoint-2" in error
    resumed = trained(out, "fsdp2", resume=True, save_steps=2, save_total_limit=2)
    assert_same(resumed, saved[1], resumed_at=2)
    assert any(path in text and "checkpoint-2" in text for text in resumed[0].warnings)
    assert [name[:20] for name in names_in(out)] == ["checkpoint-4", "checkpoint-6", "damaged-checkpoint-4"]


def test_a_damaged_file_is_taken_from_the_second_copy_and_mended(disks, saved):
    run(lambda: train(disks.here(), "fsdp2", stop=3), **disks.on(0, 1))
    paths = [disks[0] / "checkpoint-3/model.safetensors", disks[1] / "checkpoint-3/trainer_state.json"]
    good = [path.read_bytes() for path in paths]
    for path in paths:
        flip_a_byte(path)
    (disks[1] / "checkpoint-3/optimizer/rank-00001.safetensors").unlink()
    resumed = run(lambda: train(disks.here(), "fsdp2", resume=disks.here() / "checkpoint-3"), **disks.on(0, 1))
    assert_same(resumed, saved[1], resumed_at=3)
    assert [path.read_bytes() for path in paths] == good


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
def test_one_nodes_disk_fails(disks, saved, fault, cause, async_save):
    def job():
        if node() == 1 and fault is fill_disk:
            mount("none", disks.here(), "tmpfs", data="size=1m")

        def arm(trainer):
            trainer.add_callback(At(6, lambda _: (trainer._run.saver.wait(), node() == 1 and fault(disks))))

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


def test_random_kills(tmp_path):
    assert soak.soak(tmp_path, kills=9, seed=1).total() == 9


@pytest.mark.core
@pytest.mark.parametrize(("number", "victim"), [(signal.SIGTERM, 1), (signal.SIGUSR1, 0)])
def test_a_signal_to_one_rank_saves_and_stops_all(tmp_path, saved, number, victim, monkeypatch):
    monkeypatch.setenv("FSDP_SAFE_ASYNC_SAVE", str(bool(victim)))
    send = At(2, lambda _: rank() == victim and os.kill(os.getpid(), number))
    stopped = trained(tmp_path, "fsdp2", save_strategy="epoch", given={"callbacks": [send]}, **JIT)
    assert [max(result.losses) for result in stopped] == [2, 2]
    assert names_in(tmp_path) == ["checkpoint-2"]
    assert_same(trained(tmp_path, "fsdp2", resume=True, **JIT), saved[1], resumed_at=2)


def test_the_checkpoint_of_a_signal_outlives_the_last_pruning(tmp_path):
    options = best_at(1)
    options["given"]["callbacks"].append(At(3, lambda _: os.kill(os.getpid(), signal.SIGTERM)))
    trained(tmp_path, "single", save_total_limit=1, **options, **JIT)
    assert names_in(tmp_path) == ["checkpoint-1", "checkpoint-3"]


def test_the_signal_handlers_return_when_train_raises(tmp_path):
    def job():
        before = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)]
        train(tmp_path, "single", stop=1, **JIT)
        return [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)] == before

    assert run(job, 1) == [True]
