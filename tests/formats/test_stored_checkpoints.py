"""Checkpoints of every format that a release has written still resume.

`python -m tests.formats.test_stored_checkpoints` adds those of today's format that are missing.
"""

import json
import os
import shutil
import socket
import tempfile
from pathlib import Path

import tests.conftest  # noqa: F401

# isort: split
import pytest
import torch

from tests.support import models, parallel
from tests.support.training import trained
from trainer_fsdp_fix.formats import manifest

FORMATS = Path(__file__).parent


@pytest.mark.core
@pytest.mark.parametrize("version", range(1, manifest.FORMAT + 1))
def test_resumes(tmp_path, version):
    shutil.copytree(FORMATS / str(version), tmp_path / "run")
    expected = json.loads((FORMATS / str(version) / "logits.json").read_text())
    resumed = trained(tmp_path / "run", "fsdp1", resume=True, data=counting)[0]
    assert resumed.first_step == 3
    torch.testing.assert_close(resumed.logits[0, -1], torch.tensor(expected), atol=1e-5, rtol=0)


@pytest.mark.core
def test_optimizer_state_that_was_pickled_whole_resumes(tmp_path):
    """Format 2 allows a rank's pickle to hold its tensors, in place of placeholders."""
    shutil.copytree(FORMATS / "2-pickled-optimizer", tmp_path / "run")
    expected = json.loads((FORMATS / "2-pickled-optimizer/logits.json").read_text())
    resumed = trained(tmp_path / "run", "fsdp1", resume=True, data=counting, optim="adafactor")[0]
    assert resumed.first_step == 3
    torch.testing.assert_close(resumed.logits[0, -1], torch.tensor(expected), atol=1e-5, rtol=0)


@pytest.mark.core
def test_strided_shards_resume(tmp_path):
    """FSDP beside tensor parallelism has written it, so it has tiles and series of every second rank."""
    shutil.copytree(FORMATS / "2-strided", tmp_path / "run")
    tensors = manifest.read(tmp_path / "run/checkpoint-3").tensors.values()
    assert any(one.tiles and one.extents[0].series.ranks.step == 2 for one in tensors)
    expected = json.loads((FORMATS / "2-strided/logits.json").read_text())
    resumed = trained(tmp_path / "run", "fsdp1", resume=True, data=counting, model=parallel.llama)[0]
    assert resumed.first_step == 3
    torch.testing.assert_close(resumed.logits[0, -1], torch.tensor(expected), atol=1e-4, rtol=0)


def counting():
    """Every batch is the same, so the result does not depend on how a version of torch shuffles."""
    return [{"input_ids": row, "labels": row} for row in models.PROBE[:1].tolist() * 48]


if __name__ == "__main__":
    socket.gethostname = lambda: "node-a"  # The fixture names no real host or path.
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["TEST_REFERENCE_RUNS"] = "."
        for suffix, backend, model in (
            ("", "fsdp2", models.llama),
            ("-strided", "fsdp-tp", parallel.on_load("fsdp-tp")),
        ):
            if not (folder := FORMATS / f"{manifest.FORMAT}{suffix}").exists():
                logits = trained(backend, backend, data=counting, model=model)[0].logits
                shutil.copytree(f"{backend}/checkpoint-3", folder / "checkpoint-3")
                (folder / "logits.json").write_text(json.dumps(logits[0, -1].tolist()) + "\n")
