"""Trying a store out before a run depends on it."""

import pytest

from tests.support.buckets import Fault
from tests.support.ranks import failure, rank, run
from trainer_fsdp_fix.checkpoint.remote.access import check_access
from trainer_fsdp_fix.distributed import registry
from trainer_fsdp_fix.storage.stores.opening import open_store


def check(location):
    import torch.distributed as dist

    dist.init_process_group("gloo")
    ranks = registry.job_ranks(30)
    with ranks.together("use the remote"):
        check_access(open_store(str(location)), ranks)


def test_it_leaves_nothing(bucket, tmp_path):
    run(lambda: check(bucket.url))
    assert bucket.paths() == []
    run(lambda: check(tmp_path / "new"))
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (Fault(403, "PUT", times=1), "s3:PutObject"),
        (Fault(403, "GET run/", times=1), "s3:GetObject"),
        (Fault(403, r"GET \?"), "s3:ListBucket"),
        (Fault(403, "DELETE", times=1), "s3:DeleteObject"),
        (Fault(200, "GET run/", text="other bytes"), "did not come back as it was"),
    ],
)
def test_all_ranks_learn_what_one_cannot_do(bucket, fault, expected):
    bucket.inject(fault)
    error = failure(lambda: check(bucket.url))
    assert error.startswith("RemoteError: could not use the remote") and expected in error


def test_a_store_that_ignores_the_condition_of_a_write(bucket, monkeypatch):
    def overwrite(store, path, data):
        store.replace(path, data)
        return True

    monkeypatch.setattr("trainer_fsdp_fix.storage.stores.bucket.BucketStore.create_exclusively", overwrite)
    assert "no conditional writes" in failure(lambda: check(bucket.url))


def test_ranks_that_see_different_stores(tmp_path):
    assert "what rank 1 writes" in failure(lambda: check(tmp_path / str(rank())))
