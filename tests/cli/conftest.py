import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.commands import cli
from tests.support.training import trained


class RemoteRun(NamedTuple):
    """`out` has steps 2, 4 and 6. `remote` is the folder to which the run has uploaded, and has the last two."""

    out: Path
    remote: Path
    results: list


@pytest.fixture(scope="session")
def _remote_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("remote_run")
    safe = {"remote": str(root / "remote"), "remote_limit": 2}
    return root, trained(root / "out", "fsdp2", save_steps=2, safe=safe)


@pytest.fixture
def remote_run(tmp_path, _remote_run):
    root, results = _remote_run
    return RemoteRun(*(shutil.copytree(root / name, tmp_path / name) for name in ("out", "remote")), results)


@pytest.fixture
def filled(bucket, remote_run):
    """A bucket with steps 4 and 6 of that run."""
    for step in (4, 6):
        cli("copy", remote_run.out / f"checkpoint-{step}", f"{bucket.url}/")
    return bucket
