"""A node of a network filesystem must see a checkpoint that another node has renamed into place."""

import errno
import os

import pytest
import torch.distributed as dist
from torch import nn

from tests.support.ranks import rank, run
from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.checkpoint.lifecycle.publish import TempDir
from trainer_fsdp_fix.checkpoint.lifecycle.recovery import recover_folder
from trainer_fsdp_fix.checkpoint.manager import CheckpointManager
from trainer_fsdp_fix.checkpoint.state.model_weights import ModelWeights
from trainer_fsdp_fix.distributed.registry import job_ranks
from trainer_fsdp_fix.distributed.topology import detect_topology
from trainer_fsdp_fix.errors import CheckpointError


def cache_absence_of(folder):
    """Act like an NFS client that has looked for `folder` in vain: deny it until its parent is listed with it there."""
    stat, scandir, is_cached = os.stat, os.scandir, [True]

    def stale_stat(path, **options):
        if is_cached and str(path) == str(folder):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return stat(path, **options)

    def refreshing_scandir(path):
        if str(path) == str(folder.parent) and folder.name in os.listdir(path):
            is_cached.clear()
        return scandir(path)

    os.stat, os.scandir = stale_stat, refreshing_scandir


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_every_rank_finds_the_folder(tmp_path, is_interrupted):
    folder = tmp_path / "checkpoint-1"

    def fail(*_):
        raise OSError(errno.EIO, "the rename failed")

    def job():
        dist.init_process_group("gloo")
        ranks, model = job_ranks(30), nn.LayerNorm(2)
        if rank() == 1:
            cache_absence_of(folder)
        manager, items = CheckpointManager(ranks), [ModelWeights("model", backend_of(model))]
        if is_interrupted:
            with pytest.MonkeyPatch.context() as patches, pytest.raises(CheckpointError, match="the rename failed"):
                patches.setattr(TempDir, "publish", fail)
                manager.save(folder, items)
            recover_folder(folder, detect_topology(folder, ranks), ranks)
        else:
            manager.save(folder, items)
        return os.path.isdir(folder)

    assert run(job) == [True, True]
