"""`HookQueue` without a trainer."""

import time

import torch
import torch.distributed as dist

from tests.support.ranks import rank, run
from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.checkpoint.manager import CheckpointManager
from trainer_fsdp_fix.checkpoint.save import hook_queue
from trainer_fsdp_fix.checkpoint.save.hook_queue import Hook, HookQueue
from trainer_fsdp_fix.checkpoint.state.model_weights import ModelWeights
from trainer_fsdp_fix.distributed.registry import job_ranks


def test_ranks_keep_meeting_while_one_waits_for_its_hook_so_that_none_times_out(tmp_path, monkeypatch):
    monkeypatch.setattr(hook_queue, "_POLL_SECONDS", 0.01)
    model = torch.nn.Linear(2, 2)

    def job():
        dist.init_process_group("gloo")
        ranks, meetings, ended = job_ranks(30), [], []
        manager, gather = CheckpointManager(ranks), ranks.gather
        queue = HookQueue(manager.followers, manager.pins)

        def slow():
            while meetings.count("busy hooks") < 5:
                time.sleep(0.01)
            ended.append(True)

        with manager.saving(tmp_path / "saved") as pending:
            pending.add([ModelWeights("model", backend_of(model))])
            queue.expect("saved", [Hook("slow", slow)] if rank() == 1 else [], ranks)
        ranks.gather = lambda label, value: meetings.append(label) or gather(label, value)
        manager.drain()
        return ended

    assert run(job) == [[], [True]]
