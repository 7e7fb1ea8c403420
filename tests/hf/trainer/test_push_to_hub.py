"""`push_to_hub`, against a stand-in for the Hub on this machine."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import torch
import transformers.trainer
from transformers import AutoModelForCausalLM

from tests.support import models
from tests.support.faults import assert_all_whole
from tests.support.ranks import rank, run
from tests.support.training import make_trainer, result_of
from trainer_fsdp_fix.hf.compat import IS_V5

pytestmark = pytest.mark.training


def serve(repo):
    """Starts a server that unpacks each commit into `repo`, and points this process's Hub client at it."""

    class Hub(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            reply = {"url": f"{endpoint}/team/model", "commitUrl": f"{endpoint}/team/model/commit/1", "commitOid": "1"}
            if "/preupload/" in self.path:
                plain = {"uploadMode": "regular", "shouldIgnore": False}
                reply = {"files": [{"path": file["path"], **plain} for file in json.loads(body)["files"]]}
            for item in map(json.loads, body.splitlines() if "/commit/" in self.path else ()):
                if item["key"] == "file":
                    path = repo / item["value"]["path"]
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(base64.b64decode(item["value"]["content"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    endpoint = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    huggingface_hub.constants.ENDPOINT = huggingface_hub.hf_api.api.endpoint = endpoint
    huggingface_hub.constants.HF_HUB_DISABLE_XET = True
    if IS_V5:
        transformers.trainer.hf_api().endpoint = endpoint


@pytest.mark.core
def test_the_committed_folder_is_pushed(tmp_path):
    repo, out = tmp_path / "repo", tmp_path / "out"

    def job():
        if rank() == 0:
            serve(repo)
        options = {"hub_model_id": "team/model", "hub_token": "stand-in", "hub_strategy": "all_checkpoints"}
        trainer = make_trainer(out, "fsdp2", push_to_hub=True, hub_always_push=True, **options)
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
