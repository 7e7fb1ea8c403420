"""Processes that are forked from one that uses a bucket."""

import gc
import multiprocessing

import pytest

from tests.support.buckets import Fault
from tests.support.stores import in_rank, refusal
from trainer_fsdp_fix.storage.stores.opening import open_store


def in_fork(work):
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    child = context.Process(target=lambda: results.put(work()))
    child.start()
    child.join()
    assert child.exitcode == 0
    return results.get()


def test_a_fork_gets_an_error_and_does_its_parent_no_harm(bucket, tmp_path):
    def job():
        stores = [open_store(bucket.url)]
        in_fork(lambda: stores[0].replace("a", b"abc"))  # The parent has made no request yet.
        assert stores[0].read("a") == b"abc"

        def child():
            messages = [refusal(stores.pop().folders), refusal(open_store(bucket.url).folders)]
            gc.collect()
            return messages, open_store(str(tmp_path)).folders()

        messages, _ = in_fork(child)
        assert all("forked" in message and '"spawn"' in message for message in messages)
        assert stores[0].read("a") == b"abc"

    in_rank(job)


@pytest.mark.training
def test_loader_workers_are_forked_during_an_upload(bucket, tmp_path):
    from transformers import TrainerCallback

    from tests.support import models
    from tests.support.training import make_trainer

    class HoldsTheFirstUpload(TrainerCallback):
        """Each epoch is one step, and forks new workers."""

        def on_epoch_begin(self, args, state, control, **kwargs):
            if state.global_step == 1:
                bucket.await_request("PUT run/checkpoint-1/")
            if state.global_step == 2:
                bucket.heal()

    def job():
        options = {"max_steps": 3, "save_steps": 1, "dataloader_num_workers": 2, "per_device_train_batch_size": 4}
        safe, given = {"remote": bucket.url, "async_save": False}, {"callbacks": [HoldsTheFirstUpload()]}
        make_trainer(tmp_path, "single", data=lambda: models.rows(4), safe=safe, given=given, **options).train()

    bucket.inject(Fault("hold", "PUT run/checkpoint-1/"))
    in_rank(job)
    assert bucket.checkpoints() == ["checkpoint-1", "checkpoint-2", "checkpoint-3"]
