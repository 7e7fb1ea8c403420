"""`load_pretrained` of a Hub name, against a stand-in for the Hub on this machine."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file

from tests.support import models
from tests.support.ranks import failure, run
from trainer_fsdp_fix import load_pretrained

COMMIT = "1" * 40


def serve(repo, cache):
    """Serves the files in `repo`, and points this process's Hub client at them. Returns the names downloaded."""
    files = {str(path.relative_to(repo)): path.read_bytes() for path in repo.rglob("*") if path.is_file()}
    downloaded = set()

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = unquote(urlsplit(self.path).path)
            name = path.partition(f"/resolve/{COMMIT}/")[2]
            tree = [{"type": "file", "path": file, "size": len(data), "oid": "0"} for file, data in files.items()]
            info = {"id": "team/model", "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}
            body = files[name] if name else json.dumps(tree if "/tree/" in path else info).encode()
            self.send_response(200)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                downloaded.add(name)
                self.wfile.write(body)

        do_GET = do_HEAD

    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    endpoint, settings = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
    settings.HUGGINGFACE_CO_URL_TEMPLATE = settings.HUGGINGFACE_CO_URL_TEMPLATE.replace(settings.ENDPOINT, endpoint)
    settings.ENDPOINT = huggingface_hub.hf_api.api.endpoint = endpoint
    huggingface_hub.file_download.HUGGINGFACE_CO_URL_TEMPLATE = settings.HUGGINGFACE_CO_URL_TEMPLATE
    settings.HF_HUB_CACHE, settings.HF_HUB_OFFLINE, settings.HF_HUB_DISABLE_IMPLICIT_TOKEN = str(cache), False, True
    return downloaded


def publish(repo, index, pattern):
    """Writes a model in two shards, beside a file that nobody needs. Returns the model and the shards' names."""
    model = models.llama(tie_word_embeddings=False)
    model.config.save_pretrained(repo)
    state, shards = model.state_dict(), [pattern.format(number) for number in (1, 2)]
    weight_map = {name: shards[place % 2] for place, name in enumerate(state)}
    for shard in shards:
        (repo / shard).parent.mkdir(exist_ok=True)
        save = save_file if shard.endswith(".safetensors") else torch.save
        save({name: state[name] for name in state if weight_map[name] == shard}, repo / shard)
    (repo / index).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (repo / "model-unquantised.safetensors").write_text("not in the index")
    return model, shards


@pytest.mark.core
@pytest.mark.parametrize(
    ("index", "pattern"),
    [
        ("model.safetensors.index.json", "model.safetensors-{:05d}-of-00002.safetensors"),
        ("model.safetensors.index.json", "weights/part [{}].safetensors"),
        ("pytorch_model.bin.index.json", "pytorch_model_{:05d}-of-00002.bin"),
    ],
)
def test_the_shards_in_the_index_are_downloaded_and_no_others(tmp_path, index, pattern):
    published, shards = publish(tmp_path / "repo", index, pattern)

    def job():
        downloaded, results = serve(tmp_path / "repo", tmp_path / "cache"), []
        for offline in (False, True):
            huggingface_hub.constants.HF_HUB_OFFLINE = offline
            load_pretrained(model := models.llama(tie_word_embeddings=False), "team/model")
            results.append(models.logits_of(model))
        return downloaded - {""}, results

    downloaded, results = run(job, 1)[0]
    assert downloaded == {"config.json", index, *shards}
    torch.testing.assert_close(results, [models.logits_of(published)] * 2)


def test_a_shard_that_the_repository_lacks_is_named(tmp_path):
    publish(tmp_path / "repo", "model.safetensors.index.json", "part-{}.safetensors")
    (tmp_path / "repo/part-2.safetensors").unlink()

    def job():
        serve(tmp_path / "repo", tmp_path / "cache")
        load_pretrained(models.llama(tie_word_embeddings=False), "team/model")

    assert "part-2.safetensors is missing" in failure(job, 1)
