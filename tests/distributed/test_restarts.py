"""torchrun restarts the ranks, but may keep its store, and counts the restarts differently on each node."""

import os

import torch.distributed as dist

from tests.support.ranks import node, rank, run
from tests.support.training import assert_opens, train
from trainer_fsdp_fix.distributed.ranks import Ranks


def test_nodes_with_different_restart_counts_train(tmp_path):
    def job():
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(node())
        return train(tmp_path, "fsdp2", stop=3, safe={"timeout": 10})

    assert_opens(tmp_path / "checkpoint-3", run(job, nodes=2)[0].logits)


def test_what_earlier_attempts_left_in_the_store_does_no_harm(tmp_path):
    def attempt(number):
        ranks = Ranks(rank(), 3, dist.FileStore(str(tmp_path / "store"), -1), timeout=20)
        return ranks.gather("attempt", (number, rank())), ranks.position

    positions = set()
    for number in range(3):
        (values, position), *others = run(lambda number=number: attempt(number), 3)
        assert values == [(number, 0), (number, 1), (number, 2)]
        assert others == [(values, position)] * 2
        positions.add(position)
    assert len(positions) == 3
