"""The choice of the network interface for the package's own connections."""

import itertools
import os
import shutil
import subprocess

import psutil
import pytest
import torch.distributed as dist

from tests.support.ranks import can_mount, libc, rank, run
from trainer_fsdp_fix.distributed.interfaces import first_match
from trainer_fsdp_fix.distributed.registry import job_ranks

_CLONE_NEWNET = 0x40000000


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("", None),
        ("ib", "ib10"),
        ("=ib1", "ib1"),
        ("=ib", None),
        ("bond, ib1,eth", "ib10"),
        ("eth0:1234", "eth0"),
        ("^docker,eth", "ib10"),
        ("^=docker0,eth,ib10", "eth0"),
        ("^docker,eth,ib", None),
    ],
)
def test_nccls_syntax(setting, expected):
    assert first_match(setting, ["docker0", "eth0", "ib10", "ib1"]) == expected


@pytest.mark.skipif(not (can_mount() and shutil.which("ip")), reason="needs root and iproute2")
def test_connections_use_the_interface_that_nccl_was_given():
    """The ranks share a private network, with one interface that leads to `MASTER_ADDR` and one that NCCL is to use."""
    numbers = itertools.count()

    def listening_on(setting, **variables):
        os.environ.update(NCCL_SOCKET_IFNAME=setting, **variables)
        before = psutil.Process().net_connections()
        ranks = job_ranks(30, f"connection {next(numbers)}")
        ranks.barrier("connected")
        (address,) = {one.laddr.ip for one in psutil.Process().net_connections() if one not in before}
        return ranks.interface, address

    def job():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo")
        del os.environ["GLOO_SOCKET_IFNAME"]
        return [
            listening_on("down,fast"),
            listening_on("^docker"),
            listening_on("absent" if rank() else "fast"),
            listening_on("fast", GLOO_SOCKET_IFNAME="slow0"),
        ]

    def in_a_network_of_its_own():
        if libc.unshare(_CLONE_NEWNET):
            return None
        commands = ["link add slow0 type veth peer name fast0", "link add down0 type veth peer name down1"]
        commands += [f"address add {address} dev {name}" for name, address in addresses.items()]
        commands += [f"link set {name} up" for name in ("lo", "slow0", "fast0")]
        subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)
        return run(job, address=addresses["slow0"])

    addresses = {"slow0": "192.0.2.1", "fast0": "192.0.2.2", "down0": "192.0.2.3"}
    (by_rank,) = run(in_a_network_of_its_own, 1)
    if by_rank is None:
        pytest.skip("network namespaces are not available")
    assert by_rank == [[(name, addresses[name]) for name in ("fast0", "slow0", "slow0", "slow0")]] * 2
