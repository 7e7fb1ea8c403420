"""`push_to_hub`, against a stand-in for the Hub on this machine."""

import base64
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import torch
import transformers.trainer
from transformers import AutoModelForCausalLM, TrainerCallback

from tests.support import models
from tests.support.faults import assert_all_whole
from tests.support.held_writes import holding_back_writes
from tests.support.hooks import opened_by
from tests.support.ranks import rank, run
from tests.support.training import At, assert_opens, catch_logs, make_trainer, names_in, result_of
from trainer_fsdp_fix import FSDPSafeTrainer
from trainer_fsdp_fix.hf.compat import IS_V5

pytestmark = pytest.mark.training


HUB = {"push_to_hub": True, "hub_model_id": "team/model", "hub_token": "stand-in"}


def serve(repo, gate=None, *, refuses=False):
    """Starts a server that unpacks each commit into `repo`, and points this process's Hub client at it.

    Commits wait for the event `gate`. Returns a list that receives their messages.
    """
    messages = []

    class Hub(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            reply = {"url": f"{endpoint}/team/model", "commitUrl": f"{endpoint}/team/model/commit/1", "commitOid": "1"}
            if "/preupload/" in self.path:
                plain = {"uploadMode": "regular", "shouldIgnore": False}
                reply = {"files": [{"path": file["path"], **plain} for file in json.loads(body)["files"]]}
            if "/commit/" in self.path and gate:
                gate.wait()
            for item in map(json.loads, body.splitlines() if "/commit/" in self.path else ()):
                if item["key"] == "header":
                    messages.append(item["value"]["summary"])
                if item["key"] == "file":
                    path = repo / item["value"]["path"]
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(base64.b64decode(item["value"]["content"]))
            self.send_response(403 if refuses and "/commit/" in self.path else 200)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    endpoint = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    huggingface_hub.constants.ENDPOINT = huggingface_hub.hf_api.api.endpoint = endpoint
    huggingface_hub.constants.HF_HUB_DISABLE_XET = True
    if IS_V5:
        transformers.trainer.hf_api().endpoint = endpoint
    return messages


@pytest.mark.core
def test_the_committed_folder_is_pushed(tmp_path):
    repo, out = tmp_path / "repo", tmp_path / "out"

    def job():
        if rank() == 0:
            serve(repo)
        trainer = make_trainer(out, "fsdp2", hub_always_push=True, hub_strategy="all_checkpoints", **HUB)
        trainer.add_callback(holding_back_writes(out, until=5))
        trainer.train()
        (out / ".fsdp_safe-staging-0").mkdir(exist_ok=True)
        (out / ".fsdp_safe-staging-0/unfinished").write_text("x")
        trainer.save_model()
        return result_of(trainer, "fsdp2").logits

    logits = run(job)[0]
    assert sorted(path.name for path in repo.iterdir() if path.is_dir()) == ["checkpoint-3", "checkpoint-6"]
    assert_all_whole(repo)
    for folder in (repo, repo / "checkpoint-6"):
        torch.testing.assert_close(models.logits_of(AutoModelForCausalLM.from_pretrained(folder)), logits)


class NotesPushes(TrainerCallback):
    def __init__(self):
        self.calls = []

    def on_push_begin(self, args, state, control, **kwargs):
        self.calls.append((state.global_step, threading.current_thread() is threading.main_thread()))


@pytest.mark.parametrize(
    ("strategy", "folders", "endings"),
    [("end", [], []), ("every_save", [], [""]), ("checkpoint", ["last-checkpoint"], ["", ", checkpoint"])],
)
def test_each_strategy_makes_stocks_commits_with_the_saved_step(tmp_path, strategy, folders, endings):
    repo, out = tmp_path / "repo", tmp_path / "out"

    def job():
        messages, pushes = serve(repo), NotesPushes()
        given = {"callbacks": [holding_back_writes(out, until=5), pushes], "processing_class": models.tokenizer()}
        options = {"hub_strategy": strategy, "hub_always_push": True, "safe": {"async_save": True}, "given": given}
        trainer = make_trainer(out, "single", **options, **HUB)
        trainer.train()
        assert (repo / "tokenizer.json").exists() == bool(endings)
        assert pushes.calls == ([(3, True), (6, True)] if endings and IS_V5 else [])
        trainer.push_to_hub()
        return messages

    during = [f"Training in progress, step {step}{ending}" for step in (3, 6) for ending in endings]
    assert run(job, 1) == [[*during, "End of training"]]
    assert [path.name for path in repo.iterdir() if path.is_dir()] == folders


@pytest.mark.parametrize("async_save", ["auto", False])
def test_a_checkpoint_stays_until_its_upload_ends_and_later_ones_are_left_out(tmp_path, async_save):
    repo, out = tmp_path / "repo", tmp_path / "out"

    def job():
        messages = serve(repo, opened_by("the upload to the Hub on checkpoint-1"))
        options = {"save_steps": 1, "max_steps": 5, "save_total_limit": 1, "safe": {"async_save": async_save}}
        trainer = make_trainer(out, "single", hub_strategy="all_checkpoints", **options, **HUB)
        trainer.train()
        return messages

    assert run(job, 1) == [["Training in progress, step 1", "Training in progress, step 1, checkpoint"]]
    assert (repo / "checkpoint-1/fsdp_safe.json").exists()
    assert_all_whole(repo)
    assert [name for name in names_in(out) if name.startswith("checkpoint")] == ["checkpoint-5"]


def test_a_late_push_does_not_put_its_model_over_that_of_save_model(tmp_path):
    repo, out = tmp_path / "repo", tmp_path / "out"

    def job():
        messages, gate, copy = serve(repo), opened_by("Waiting for push_to_hub on checkpoint-3"), shutil.copy
        shutil.copy = lambda *paths: gate.wait(30) and copy(*paths)
        trainer = make_trainer(out, "single", max_steps=5, save_strategy="no", **HUB)
        trainer.add_callback(At(3, lambda control: setattr(control, "should_save", True)))
        trainer.add_callback(At(5, lambda _: trainer.save_model()))
        trainer.train()
        assert messages == ["Training in progress, epoch 0", "Model save"]
        return result_of(trainer, "single").logits

    assert_opens(repo, run(job, 1)[0])


def test_a_failed_upload_is_logged_and_training_goes_on(tmp_path):
    def job():
        serve(tmp_path / "repo", refuses=True)
        lines = catch_logs("WARNING")
        make_trainer(tmp_path / "out", "single", max_steps=1, hub_strategy="checkpoint", **HUB).train()
        return lines

    assert any(line.startswith("The push of checkpoint-1 to the Hub has failed") for line in run(job, 1)[0])


def test_the_scripts_own_code_around_a_push_finds_the_finished_folder(tmp_path):
    class OwnPush(FSDPSafeTrainer):
        def _push_from_checkpoint(self, checkpoint_folder):
            assert threading.current_thread() is threading.main_thread()
            shutil.copy(f"{checkpoint_folder}/fsdp_safe.json", tmp_path / "pushed")

    def job():
        serve(tmp_path / "repo")
        lines = catch_logs("INFO")
        make_trainer(tmp_path / "a", "single", max_steps=1, cls=OwnPush, safe={"async_save": True}, **HUB).train()
        make_trainer(tmp_path / "b", "single", max_steps=1, given={"callbacks": [NotesPushes()]}, **HUB).train()
        return "\n".join(lines)

    (log,) = run(job, 1)
    assert (tmp_path / "pushed").exists()
    assert "Saves block, because the script's _push_from_checkpoint needs the finished folder" in log
    assert ("Saves block, because NotesPushes.on_push_begin may need" in log) == IS_V5
