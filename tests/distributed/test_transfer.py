import random

import pytest
import torch
import torch.distributed as dist

from tests.support.ranks import failure, rank, run
from trainer_fsdp_fix.distributed import transfer
from trainer_fsdp_fix.distributed.registry import job_ranks
from trainer_fsdp_fix.distributed.topology import detect_topology
from trainer_fsdp_fix.distributed.transfer import ReadRequest, TransferPlan
from trainer_fsdp_fix.sharding.region import Region


@pytest.fixture(autouse=True)
def small_window(monkeypatch):
    monkeypatch.setattr(transfer, "WINDOW", 64)


def connect():
    dist.init_process_group("gloo")
    return job_ranks(30)


def bytes_of(source):
    return ((torch.arange(500) * 7 + source) % 256).to(torch.uint8)


def test_every_rank_gets_what_it_wants_in_order_through_a_small_window():
    def job():
        ranks, chance = connect(), random.Random(rank())
        wants = [
            ReadRequest(chance.randrange(3), None, Region(*sorted(chance.sample(range(500), 2))))
            for _ in range(20 * rank())
        ]
        got = []
        TransferPlan(ranks, wants).run(
            ranks, lambda _, region: bytes_of(rank())[region.slice], lambda *part: got.append(part[2].tolist())
        )
        assert all(len(part) <= 64 for part in got)
        expected = [value for want in wants for value in bytes_of(want.source)[want.region.slice].tolist()]
        return [value for part in got for value in part] == expected

    assert run(job, 3) == [True] * 3


def test_a_sender_that_fails_does_not_leave_the_receivers_waiting():
    def read(*_):
        raise OSError("bad sector")

    def job():
        ranks = connect()
        with ranks.together("copy"):
            TransferPlan(ranks, [ReadRequest(1, None, Region(0, 500))] * (rank() != 1)).run(
                ranks, read, lambda *_: None
            )

    assert "could not copy: rank 1 on " in failure(job, 3, timeout=20)


def test_ranks_in_different_calls_fail_instead_of_mixing_their_data():
    assert "are in different calls" in failure(lambda: connect().gather(f"call {rank()}", None))


def test_collectives_ignore_the_default_device():
    def job():
        ranks = connect()
        with torch.device("meta"):
            return ranks.broadcast("a", rank()), ranks.gather("b", rank()), ranks.exchange("c", {1 - rank(): "hello"})

    assert run(job)[1] == (0, [0, 1], {0: "hello"})


def test_domains_are_probed(disks, tmp_path):
    assert run(lambda: detect_topology(disks.here() / "new/folder", connect()).disk_of, 4, **disks.on(0, 1))[3] == (
        0,
        0,
        2,
        2,
    )
    assert run(lambda: detect_topology(tmp_path / f"node-{rank() % 2}", connect()).disk_of, 3)[0] == (0, 1, 0)
