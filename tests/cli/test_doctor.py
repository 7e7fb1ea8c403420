"""The `doctor` command."""

import json
import re
from importlib.metadata import version

import pytest
import torch

from tests.support.buckets import Fault
from tests.support.commands import call, cli, torchrun
from tests.support.ranks import can_mount, launch, make_read_only, node
from trainer_fsdp_fix.cli.main import commands


def test_doctor_alone(tmp_path):
    output = cli("doctor", tmp_path / "new")
    assert f"torch {torch.__version__}" in output
    assert "Verdict: ready" in output


def doctor_on(disks, before=lambda: None, *options):
    def job():
        before()
        return commands.main(["doctor", str(disks.here()), "--json", *options], standalone_mode=False)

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


def test_doctor_tries_the_remote_on_every_rank(disks, bucket):
    statuses, report = doctor_on(disks, lambda: None, "--remote", bucket.url)
    results = {finding["check"]: finding["result"] for finding in report["findings"]}
    assert (statuses, results["remote"]) == ([0, 0], f"every rank wrote, read and deleted an object in {bucket.url}")
    assert f"obstore {version('obstore')}" in results["versions"]
    assert len(bucket.requests("DELETE")) == 2
    assert bucket.paths() == []


def test_doctor_takes_the_remote_from_the_variable(tmp_path, bucket, monkeypatch):
    monkeypatch.setenv("FSDP_SAFE_REMOTE", bucket.url)
    bucket.inject(Fault(403, "DELETE"))
    output = cli("doctor", tmp_path, status=1)
    assert "s3:DeleteObject" in output
    assert "Verdict: not ready: see remote" in output


@pytest.mark.parametrize("words", [["s3://key:a-secret@bucket"], ["out", "--remote", "s3://key:a-secret@bucket"]])
def test_doctor_repeats_no_credentials(words):
    output = cli("doctor", *words, status=2)
    assert "--remote" in output and "a-secret" not in output


@pytest.mark.slow
@pytest.mark.integration
def test_doctor_with_a_remote_under_torchrun(tmp_path, bucket):
    output = call([*torchrun(2), "-m", "trainer_fsdp_fix", "doctor", tmp_path, "--remote", bucket.url])
    assert "every rank wrote" in output and "Verdict: ready" in output
