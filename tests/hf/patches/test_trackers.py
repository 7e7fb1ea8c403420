"""The callbacks that transformers has for trackers, with stand-ins for the trackers' own libraries."""

import inspect
import os
import pkgutil
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
from transformers import TrainerState
from transformers.integrations import integration_utils
from transformers.integrations.integration_utils import WandbLogModel

from tests.support.held_writes import holding_back_writes
from tests.support.hooks import opened_by
from tests.support.ranks import run
from tests.support.training import At, catch_logs, make_trainer, names_in
from trainer_fsdp_fix.hf.patches import private_attributes
from trainer_fsdp_fix.hf.patches.trackers import OnSave, classify


class RunsOfThread(threading.local):
    """MLflow's active runs."""

    def get(self):
        return vars(self).setdefault("runs", [])


@pytest.fixture(autouse=True)
def mlflow_runs(monkeypatch):
    runs = RunsOfThread()
    monkeypatch.setitem(sys.modules, "mlflow.tracking.fluent", SimpleNamespace(_active_run_stack=runs))
    return runs


def tracker(name, library=None, **attributes):
    """A tracker's callback that has been set up, and that only has `on_save`. Its constructor needs the library."""
    kind, library = getattr(integration_utils, name), library or mock.MagicMock()
    silent = {event: lambda *_, **__: None for event in dir(kind) if event.startswith("on_") and event != "on_save"}
    callback = object.__new__(type(name, (kind,), silent | {"__del__": lambda _: None}))
    handles = ("_wandb", "_ml_flow", "_clearml", "_clearml_task", "_trackio", "live", "cp", "_log_model_checkpoint")
    vars(callback).update(dict.fromkeys(handles, library), _initialized=True, **attributes)
    callback._checkpoints_saved = []
    return callback


@pytest.mark.core
def test_the_declared_attributes_are_the_trackers():
    for declared in private_attributes.TRACKERS:
        kind = pkgutil.resolve_name(declared.target.removesuffix(f".{declared.name}"))
        assert f"self.{declared.name} = " in inspect.getsource(kind)


@pytest.mark.core
@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("WandbCallback", {"_log_model": WandbLogModel.END}, OnSave.IGNORES_FOLDER),
        ("WandbCallback", {"_log_model": WandbLogModel.CHECKPOINT}, OnSave.CAN_RUN_LATER),
        ("MLflowCallback", {"_log_artifacts": False}, OnSave.IGNORES_FOLDER),
        ("MLflowCallback", {"_log_artifacts": True}, OnSave.CAN_RUN_LATER),
        ("DagsHubCallback", {"_log_artifacts": True}, OnSave.CAN_RUN_LATER),
        ("ClearMLCallback", {"_log_model": False}, OnSave.IGNORES_FOLDER),
        ("ClearMLCallback", {"_log_model": True}, OnSave.NEEDS_FOLDER_NOW),
        ("NeptuneCallback", {"_log_checkpoints": None, "_should_upload_checkpoint": False}, OnSave.IGNORES_FOLDER),
        ("NeptuneCallback", {"_log_checkpoints": "last", "_should_upload_checkpoint": True}, OnSave.NEEDS_FOLDER_NOW),
        ("DVCLiveCallback", {"_log_model": True}, OnSave.IGNORES_FOLDER),
        ("DVCLiveCallback", {"_log_model": "all"}, OnSave.NEEDS_FOLDER_NOW),
        ("FlyteCallback", {"sync_checkpoints": False}, OnSave.IGNORES_FOLDER),
        ("FlyteCallback", {"sync_checkpoints": True}, OnSave.NEEDS_FOLDER_NOW),
        ("TrackioCallback", {}, OnSave.IGNORES_FOLDER),
        ("SwanLabCallback", {"_log_model": "checkpoint"}, OnSave.IGNORES_FOLDER),
    ],
)
def test_a_tracker_is_said_to_ignore_the_folder_only_if_it_does(name, settings, expected):
    library = mock.MagicMock()
    callback = tracker(name, library, **settings)
    assert classify(callback) is expected
    args = SimpleNamespace(output_dir="the-output", run_name=None, save_total_limit=None)
    callback.on_save(args, TrainerState(epoch=1, global_step=3), None)
    assert ("the-output" not in str(library.mock_calls)) == (expected is OnSave.IGNORES_FOLDER)


def test_what_is_not_known_needs_the_folder(monkeypatch):
    assert classify(tracker("WandbCallback")) is OnSave.NEEDS_FOLDER_NOW  # Its setting has another name.
    replaced = tracker("TrackioCallback")
    type(replaced).on_save = lambda *_, **__: None
    assert classify(replaced) is OnSave.NEEDS_FOLDER_NOW
    monkeypatch.delattr(sys.modules["mlflow.tracking.fluent"], "_active_run_stack")
    assert classify(tracker("MLflowCallback", _log_artifacts=True)) is OnSave.NEEDS_FOLDER_NOW


@pytest.mark.training
def test_uploads_follow_background_saves_with_the_run_and_metrics_of_their_step(tmp_path, mlflow_runs):
    def job():
        gate, events = opened_by("Waiting for"), []
        wandb, mlflow = mock.MagicMock(summary={"step": 3}), mock.MagicMock()

        def log_model(name, artifacts, **_):
            gate.wait(40)
            assert os.path.exists(f"{artifacts['model_path']}/fsdp_safe.json")
            events.append((name, list(mlflow_runs.get())))

        mlflow_runs.get().append("the run")
        mlflow.active_run, mlflow.pyfunc.log_model = lambda: mlflow_runs.get()[-1], log_model
        callbacks = [
            tracker("MLflowCallback", mlflow, _log_artifacts=True),
            tracker("WandbCallback", wandb, _log_model=WandbLogModel.CHECKPOINT),
            holding_back_writes(tmp_path, until=5),
            At(4, lambda _: wandb.summary.update(step=6)),
        ]
        callbacks[0].on_train_end = lambda *_, **__: events.append("run ended")
        make_trainer(tmp_path, "single", save_total_limit=1, given={"callbacks": callbacks}).train()
        assert events == [("checkpoint-3", ["the run"]), ("checkpoint-6", ["the run"]), "run ended"]
        assert [call.kwargs["metadata"]["step"] for call in wandb.Artifact.call_args_list] == [3, 6]
        aliases = [call.kwargs["aliases"][1] for call in wandb.log_artifact.call_args_list]
        assert aliases == ["checkpoint_global_step_3", "checkpoint_global_step_6"]

    run(job, 1)
    assert names_in(tmp_path) == ["checkpoint-6"]


@pytest.mark.training
def test_after_a_save_that_blocks_a_tracker_uploads_as_in_stock_and_in_order(tmp_path):
    def job():
        lines, gate, uploads = catch_logs("INFO"), opened_by("Waiting for"), []

        def upload(folder):
            on_training_thread = threading.current_thread() is threading.main_thread()
            if not on_training_thread:
                gate.wait(40)
            uploads.append((os.path.basename(folder), on_training_thread))

        wandb = mock.MagicMock()
        wandb.Artifact().add_dir = upload
        callbacks = [tracker("WandbCallback", wandb, _log_model=WandbLogModel.CHECKPOINT)]
        trainer = make_trainer(tmp_path, "single", given={"callbacks": callbacks})
        trainer.add_callback(At(4, lambda _: trainer.add_callback(tracker("FlyteCallback", sync_checkpoints=True))))
        trainer.train()
        assert uploads == [("checkpoint-3", False), ("checkpoint-6", True)]
        assert "Saves block, because FlyteCallback.on_save needs the finished folder." in lines

    run(job, 1)
