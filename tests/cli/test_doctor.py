"""The `doctor` command."""

import json
import re

import pytest
import torch

from tests.support.commands import cli
from tests.support.ranks import can_mount, launch, make_read_only, node
from trainer_fsdp_fix.cli.main import commands


def test_doctor_alone(tmp_path):
    output = cli("doctor", tmp_path / "new")
    assert f"torch {torch.__version__}" in output
    assert "Verdict: ready" in output


def doctor_on(disks, before=lambda: None):
    def job():
        before()
        return commands.main(["doctor", str(disks.here()), "--json"], standalone_mode=False)

    outcomes = launch(job, **disks.on(0, 1))
    return [outcome.value for outcome in outcomes], json.JSONDecoder().raw_decode(
        outcomes[0].log, outcomes[0].log.index("{\n")
    )[0]


def test_doctor_on_two_nodes(disks):
    statuses, report = doctor_on(disks)
    results = {finding["check"]: finding["result"] for finding in report["findings"]}
    assert (statuses, report["verdict"]) == ([0, 0], "ready")
    assert results["disks"].startswith("2 separate disks")
    assert re.match(r"checkpoints cross lo at [\d.]+ .B/s", results["transfer"])
    assert "with the right values" in results["collective"]
    assert "went on exactly" in results["drill"]


@pytest.mark.skipif(not can_mount(), reason="needs mount namespaces")
def test_doctor_finds_a_read_only_disk(disks):
    statuses, report = doctor_on(disks, lambda: node() and make_read_only(disks.here()))
    assert (statuses, report["verdict"]) == ([1, 1], "not ready: see disks")
