"""A trainer with `remote`: every node is lost, and the run goes on from the store."""

import json
import os
import shutil
import signal
import threading

import pytest
import torch
from transformers import Trainer, TrainerCallback

from tests.support.buckets import Fault
from tests.support.faults import flip_a_byte
from tests.support.ranks import failure, launch, rank, run
from tests.support.training import (
    At,
    assert_close,
    assert_opens,
    assert_same,
    best_at,
    make_trainer,
    names_in,
    reference,
    train,
    trained,
)
from trainer_fsdp_fix import OptimizerMismatchError
from trainer_fsdp_fix.checkpoint.remote import uploader

pytestmark = pytest.mark.training


def lose_the_last_step(bucket):
    bucket.delete("checkpoint-6/fsdp_safe.json")


@pytest.mark.core
def test_a_run_goes_on_from_the_bucket_on_new_nodes_and_on_another_backend(tmp_path, disks, bucket):
    safe = {"remote": bucket.url, "auto_resume": True}
    whole = run(lambda: train(disks.here(), "fsdp2", safe=safe), **disks.on(0, 1))
    assert_opens(bucket.download("checkpoint-6", tmp_path / "plain"), whole[0].logits)
    lose_the_last_step(bucket)
    assert_same(run(lambda: train(disks.here(), "fsdp2", safe=safe), **disks.on(2, 3)), whole, resumed_at=3)
    lose_the_last_step(bucket)
    assert_close(trained(tmp_path / "other", "zero3", ranks=3, resume=True, safe={"remote": bucket.url}), whole)


def test_a_frozen_store_holds_up_no_step_and_its_lag_is_logged(tmp_path, bucket):
    class Logs(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            if "loss" in logs:
                lags.append(logs["checkpoint_remote_lag_steps"])

    lags = []

    def job():
        freeze = At(1, lambda _: bucket.inject(Fault("hold", "(PUT|GET) run/")))
        thaw = At(6, lambda _: (uploaded.extend(bucket.checkpoints()), threading.Timer(0.2, bucket.heal).start()))
        uploaded, callbacks = [], [freeze, thaw, Logs()]
        options = {"save_steps": 1, "save_total_limit": 1, "given": {"callbacks": callbacks}}
        train(tmp_path, "fsdp1", safe={"remote": bucket.url}, **options)
        return uploaded, lags

    (uploaded, lags), _ = run(job)
    assert not uploaded and lags == sorted(lags) and lags[0] == 0 and lags[-1] >= 4
    assert bucket.checkpoints() == names_in(tmp_path) == ["checkpoint-6"]


def test_a_url_takes_that_checkpoint_and_is_only_a_starting_point_under_auto_resume(tmp_path, bucket):
    whole = reference(tmp_path / "first", "fsdp2")
    for path in (tmp_path / "first").glob("checkpoint-*/**/*.*"):
        bucket.write(str(path.relative_to(tmp_path / "first")), path.read_bytes())
    safe = {"remote": str(tmp_path / "remote"), "auto_resume": True}
    options = {"resume": f"{bucket.url}/checkpoint-3/", "safe": safe}
    assert_same(trained(tmp_path / "a", "fsdp2", **options), whole, resumed_at=3)
    assert trained(tmp_path / "b", "fsdp2", **options)[0].first_step == 6

    def refusal(url):
        return failure(lambda: train(tmp_path / "c", "single", resume=url), ranks=1)

    assert "It holds checkpoint-6, checkpoint-3. Name one of those" in refusal(bucket.url)
    assert refusal(f"{bucket.url}/checkpoint-4").startswith("NoCheckpointError")


def test_the_best_model_comes_from_the_remote_when_it_is_needed(tmp_path, bucket):
    def job(folder, **options):
        return train(tmp_path / folder, "zero2", **best_at(1), **options)

    whole = run(lambda: job("a", safe={"remote": bucket.url, "remote_limit": 2}))
    assert bucket.checkpoints() == ["checkpoint-1", "checkpoint-3", "checkpoint-4"]
    bucket.delete("checkpoint-4/fsdp_safe.json")
    shutil.rmtree(tmp_path / "a")

    def not_yet_fetched(trainer):
        trainer.add_callback(At(4, lambda _: names.extend(names_in(tmp_path / "b"))))

    names = []
    from_url = run(lambda: job("c", resume=f"{bucket.url}/checkpoint-3"))
    options = {"resume": True, "safe": {"remote": bucket.url}, "save_total_limit": 1, "before": not_yet_fetched}
    from_remote = run(lambda: (job("b", **options), names))
    assert "checkpoint-3" in from_remote[0][1] and "checkpoint-1" not in from_remote[0][1]
    assert names_in(tmp_path / "b") == ["checkpoint-1"] and bucket.checkpoints() == ["checkpoint-1", "checkpoint-4"]
    for folder, result in (("b", from_remote[0][0]), ("c", from_url[0])):
        assert result.first_step == 3 and result.best == str(tmp_path / folder / "checkpoint-1")
        assert torch.equal(result.logits, whole[0].logits)


def test_what_a_callback_edits_after_the_save_is_uploaded_as_edited(tmp_path):
    class Edits(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            path = tmp_path / f"a/checkpoint-{state.global_step}/config.json"
            threading.Event().wait(0.2)  # Time enough for an upload that did not wait.
            path.write_text(json.dumps(json.loads(path.read_text()) | {"note": "edited"}))

    safe = {"remote": tmp_path / "remote"}
    trained(tmp_path / "a", "single", safe=safe, max_steps=3, given={"callbacks": [Edits()]})
    assert json.loads((tmp_path / "remote/checkpoint-3/config.json").read_text())["note"] == "edited"
    assert trained(tmp_path / "b", "single", safe=safe, resume=True)[0].first_step == 3


def test_a_stop_saves_locally_first_and_exits_once_the_upload_is_done(tmp_path, bucket):
    def job():
        def preempt(_):
            if rank() == 0:
                bucket.inject(Fault("hold", "PUT run/checkpoint"))
                threading.Thread(target=thaw).start()
                os.kill(os.getpid(), signal.SIGTERM)

        def thaw():
            bucket.await_request("PUT run/checkpoint-2/")
            if (tmp_path / "checkpoint-2/fsdp_safe.json").exists():
                bucket.heal()

        train(tmp_path, "fsdp2", safe={"remote": bucket.url, "unattended": True}, given={"callbacks": [At(2, preempt)]})

    assert failure(job) == "SystemExit: 75"
    assert bucket.checkpoints() == ["checkpoint-2"]


def test_the_step_that_is_saved_after_an_error_is_uploaded(tmp_path, bucket):
    def job():
        trainer = make_trainer(tmp_path, "fsdp2", safe={"remote": bucket.url, "save_on_error": True})
        step = trainer.training_step

        def failing(*args, **kwargs):
            if trainer.state.global_step == 2 and rank() == 1:
                raise ValueError("a bad batch")
            return step(*args, **kwargs)

        trainer.training_step = failing
        trainer.train()

    assert launch(job)[1].error == "ValueError: a bad batch"
    assert bucket.checkpoints() == ["checkpoint-2"]


def test_a_store_that_refuses_a_write_stops_the_run_before_step_1(tmp_path, bucket):
    bucket.inject(Fault(403, "PUT"))
    steps = At(1, lambda _: pytest.fail("it trains"))
    error = failure(lambda: train(tmp_path, "fsdp2", safe={"remote": bucket.url}, given={"callbacks": [steps]}))
    assert error.startswith(f"RemoteError: could not use the remote {bucket.url}")


@pytest.mark.parametrize(
    ("safe", "trial", "text"),
    [({"remote_limit": 2}, None, "remote is not set"), ({"remote": "remote"}, {"x": 1}, "hyperparameter search")],
)
def test_what_would_not_work_is_refused(tmp_path, safe, trial, text):
    assert text in failure(lambda: make_trainer(tmp_path, "single", safe=safe).train(trial=trial), ranks=1)


def test_a_second_run_of_one_script_is_refused_the_remote_of_the_first(tmp_path):
    def job():
        for fold in ("fold-0", "fold-1"):
            train(tmp_path / fold, "single", max_steps=1, safe={"remote": tmp_path / "remote", "auto_resume": True})

    assert "a remote of its own" in failure(job, ranks=1)


def test_a_new_trainer_takes_over_the_uploads_of_one_that_has_raised(tmp_path, bucket):
    def job():
        uploader._PATIENCE = 0
        options = {"safe": {"remote": bucket.url}, "save_total_limit": 1}
        bucket.inject(Fault(403, "PUT run/checkpoint-3/"))
        train(tmp_path, "single", stop=4, **options)
        train(tmp_path, "single", resume=True, **options)
        threading._shutdown()  # As at the exit, where an upload that fails ends the process.

    run(job, ranks=1)
    assert bucket.checkpoints() == ["checkpoint-6"]


def test_a_best_that_the_remote_has_lost_is_an_error_at_the_start_and_only_if_it_is_to_be_loaded(tmp_path):
    remote = tmp_path / "remote"

    def job(folder, **options):
        return train(tmp_path / folder, "single", safe={"remote": remote}, **best_at(1) | options)

    run(lambda: job("a"), ranks=1)
    shutil.rmtree(tmp_path / "a")
    shutil.rmtree(remote / "checkpoint-4")
    flip_a_byte(remote / "checkpoint-1/model.safetensors")
    assert "best checkpoint so far" in failure(lambda: job("b", resume=True), ranks=1)
    assert run(lambda: job("c", resume=True, load_best_model_at_end=False), ranks=1)[0].first_step == 3


def test_a_best_that_stock_trainer_has_saved_is_said_to_stay_on_the_disks(tmp_path):
    def job():
        make_trainer(tmp_path / "a", "single", cls=Trainer, **best_at(1) | {"max_steps": 2}).train()
        return train(tmp_path / "a", "single", resume=True, safe={"remote": tmp_path / "remote"}, **best_at(1))

    assert any("checkpoint-1, the best checkpoint so far" in line for line in run(job, ranks=1)[0].warnings)


def test_a_save_that_a_callback_makes_is_uploaded_without_waiting_for_the_next(tmp_path, bucket):
    def job():
        class Saves(TrainerCallback):
            def on_evaluate(self, args, state, control, **kwargs):
                trainer._save_checkpoint(trainer.model, None)

        given = {"callbacks": [Saves(), At(3, lambda _: bucket.await_request("PUT run/checkpoint-2/"))]}
        options = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 100, "max_steps": 3}
        trainer = make_trainer(tmp_path, "single", safe={"remote": bucket.url}, given=given, **options)
        trainer.train()

    run(job, ranks=1)
    assert "checkpoint-2" in bucket.checkpoints()


def test_an_error_after_a_download_is_not_taken_for_a_later_job(tmp_path):
    safe = {"remote": tmp_path / "remote"}
    run(lambda: train(tmp_path / "a", "single", safe=safe, save_only_model=True, max_steps=1), ranks=1)
    error = failure(lambda: train(tmp_path / "b", "single", safe=safe, resume=True), ranks=1)
    assert error.startswith(OptimizerMismatchError.__name__)
