"""Nodes whose disks are private."""

import functools
import json
import os
import shutil
import socket
import subprocess

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.trainer_utils import get_last_checkpoint

from tests.support import models
from tests.support.ranks import can_mount, failure, libc, run
from tests.support.training import (
    assert_close,
    assert_same,
    best_at,
    make_trainer,
    names_in,
    reference,
    result_of,
    train,
    trained,
)

pytestmark = pytest.mark.training


def on(disks, order, backend="fsdp2", ranks=None, **options):
    return run(lambda: train(disks.here() / "out", backend, **options), ranks or len(order), **disks.on(*order))


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return reference(tmp_path_factory.mktemp("whole"), "fsdp2")


@pytest.mark.parametrize(
    ("backend", "ranks", "each_node"),
    [
        pytest.param("fsdp2", 2, False, marks=pytest.mark.core),
        pytest.param("fsdp1", 2, True, marks=pytest.mark.core),
        pytest.param("ddp", 2, False, marks=pytest.mark.core),
        pytest.param("zero3", 2, False, marks=pytest.mark.core),
        ("zero2", 2, True),
        pytest.param("hsdp", 4, True, marks=pytest.mark.slow),
        ("hybrid", 4, False),
    ],
)
@pytest.mark.slow_cases("hybrid-4-False", "zero2-2-True", "ddp-2-False")
def test_resume_and_best_model(tmp_path, disks, backend, ranks, each_node):
    options = {**best_at(2), "save_total_limit": 2, "save_on_each_node": each_node}
    whole = trained(tmp_path / "whole", backend, **options)
    on(disks, (0, 1), backend, ranks, stop=3, **options)
    assert_same(on(disks, (0, 1), backend, ranks, resume=True, **options), whole, resumed_at=3)
    assert names_in(disks[0] / "out") == names_in(disks[1] / "out") == ["checkpoint-2", "checkpoint-4"]
    loaded = AutoModelForCausalLM.from_pretrained(disks[0] / "out/checkpoint-2")
    torch.testing.assert_close(models.logits_of(loaded), whole[0].logits)


@pytest.mark.parametrize("order", [(1, 0), (2, 1), (0, 2)], ids=["swapped", "main is empty", "other is empty"])
def test_nodes_return_in_another_order_or_with_an_empty_disk(disks, whole, order):
    first = on(disks, (0, 1), stop=4, save_steps=1)
    assert sum("more for each checkpoint" in text for result in first for text in result.warnings) == 1
    assert_same(on(disks, order, resume=True), whole, resumed_at=4)
    listed = json.loads((disks[0] / "out/checkpoint-4/fsdp_safe.json").read_text())["files"]
    assert all((disks[index] / "out/checkpoint-4" / path).is_file() for index in order for path in listed)


def test_three_nodes_become_two_and_then_one(disks, whole):
    on(disks, (0, 1, 2), stop=3)
    assert_close(on(disks, (2, 1), "fsdp1", resume=True), whole)
    shutil.rmtree(disks[1] / "out/checkpoint-6")
    assert_close(on(disks, (1,), "single", resume=True), whole)


def test_a_ranks_small_files_are_not_on_every_disk_and_it_finds_them_from_any(disks):
    options = {"model": functools.partial(models.llama, dropout=0.3), "max_steps": 4}
    whole = on(disks, (0, 1, 2), **options)
    copies = [[(disks[n] / f"out/checkpoint-3/rng/rank-0000{rank}.pt").exists() for n in range(3)] for rank in range(3)]
    assert list(map(sum, copies)) == [3, 2, 2]
    for number in range(3):
        shutil.rmtree(disks[number] / "out/checkpoint-4")
    order = (0, copies[1].index(False), 3 - copies[1].index(False)) if copies[1][0] else (1, 0, 2)
    assert not copies[1][order[1]]  # Rank 1 comes back on a disk that lacks its file.
    assert_same(on(disks, order, resume=True, **options), whole, resumed_at=3)
    assert not (disks[order[1]] / "out/checkpoint-3/rng/rank-00001.pt").exists()  # The folder might be read-only.


def test_with_one_copy_ranges_are_sent_to_whoever_needs_them(disks, whole):
    on(disks, (0, 1), stop=3, safe={"copies": 1})
    assert not (disks[1] / "out/checkpoint-3/model.safetensors").exists()
    assert names_in(disks[1] / "out/checkpoint-3/optimizer") == ["rank-00001.safetensors", "state.pt"]
    assert_close(on(disks, (1, 2, 0), resume=True, safe={"copies": 1}), whole)


def test_when_too_much_is_lost_the_error_says_what_and_where(disks):
    on(disks, (0, 1), stop=3, safe={"copies": 1})
    error = failure(lambda: train(disks.here() / "out", "fsdp2", resume=True), **disks.on(0, 2))
    assert f"optimizer/rank-00001.safetensors is missing (written on {socket.gethostname()})" in error
    assert names_in(disks[0] / "out") == ["checkpoint-3"]


@pytest.mark.parametrize("lost", [["checkpoint-4"], ["checkpoint-2", "checkpoint-4"]], ids=["older", "none"])
def test_a_path_that_each_node_found_by_itself(disks, whole, lost):
    on(disks, (0, 1), stop=4, save_steps=2)
    for name in lost:
        shutil.rmtree(disks[0] / "out" / name)

    def job():
        return train(disks.here() / "out", "fsdp2", resume=get_last_checkpoint(disks.here() / "out"))

    assert_same(run(job, **disks.on(0, 1)), whole, resumed_at=4)


@pytest.mark.parametrize("each_node", [False, True])
@pytest.mark.parametrize("backend", ["fsdp2", "ddp"])
def test_save_model(disks, backend, each_node):
    def job():
        trainer = make_trainer(disks.here(), backend, max_steps=1, save_strategy="no", save_on_each_node=each_node)
        trainer.train()
        trainer.save_model(disks.here() / "final")
        return result_of(trainer, backend).logits

    logits = run(job, **disks.on(0, 1))[0]
    assert (disks[1] / "final").exists() == each_node
    for index in range(1 + each_node):
        torch.testing.assert_close(
            models.logits_of(AutoModelForCausalLM.from_pretrained(disks[index] / "final")), logits
        )


@pytest.fixture
def hosts():
    """Two network namespaces, joined by a cable."""
    if not (can_mount() and shutil.which("ip")):
        pytest.skip("needs root and iproute2")
    names = [f"fsdp-safe-{os.getpid()}-{index}" for index in range(2)]
    commands = [f"netns add {name}" for name in names]
    commands.append(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
    for index, name in enumerate(names):
        steps = (f"address add 192.0.2.{index + 1}/24 dev cable", "link set cable up", "link set lo up")
        commands += [f"-n {name} {step}" for step in steps]
    try:
        for command in commands:
            if subprocess.run(["ip", *command.split()], check=False).returncode:
                pytest.skip("network namespaces are not available")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


def test_across_a_network_with_other_host_names(disks, hosts, whole):
    def across(order, **options):
        enter_disk = disks.on(*order)["enter"]

        def enter(node):
            with open(f"/run/netns/{hosts[node]}") as namespace:
                assert libc.setns(namespace.fileno(), 0) == 0
            assert libc.unshare(0x04000000) == 0  # CLONE_NEWUTS
            socket.sethostname(f"node-{order[node]}")
            enter_disk(node)
            os.environ["GLOO_SOCKET_IFNAME"] = "cable"  # For the training group only: ours must find its own way.
            torch.distributed.init_process_group("gloo")
            del os.environ["GLOO_SOCKET_IFNAME"]

        return run(lambda: train(disks.here() / "out", "fsdp2", **options), nodes=2, enter=enter, address="192.0.2.1")

    across((0, 1), stop=3)
    listed = json.loads((disks[0] / "out/checkpoint-3/fsdp_safe.json").read_text())["files"]
    assert listed["optimizer/rank-00001.safetensors"]["hosts"] == ["node-1", "node-0"]
    assert_same(across((2, 1), resume=True), whole, resumed_at=3)
