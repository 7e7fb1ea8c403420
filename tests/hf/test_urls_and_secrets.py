"""A URL where a folder belongs, and credentials where they would be logged or saved."""

import json
import os
import sys
from pathlib import Path

import pytest
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from transformers import HfArgumentParser, TrainingArguments

from tests.support import models
from tests.support.buckets import SECRET_KEY, Fault
from tests.support.ranks import launch
from tests.support.stores import KEY_ID, TOKEN, assert_secrets_kept, error_body, in_rank
from tests.support.training import make_trainer
from trainer_fsdp_fix import (
    CheckpointError,
    FSDPSafeArguments,
    FSDPSafeConfig,
    flags,
    install,
    load_pretrained,
    load_state,
    save_state,
)

URL, SECRET = "s3://bucket/run", "hunter2"
WITH_SECRET = f"s3://key:{SECRET}@bucket/run"


@pytest.fixture(autouse=True)
def in_empty_folder(bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def error_of(action):
    """Runs in a rank."""
    with pytest.raises((ValueError, CheckpointError)) as raised:
        action()
    assert_secrets_kept(raised.value, [SECRET])
    return str(raised.value)


def named_automatically(url):
    return Accelerator(cpu=True, project_config=ProjectConfiguration(url, automatic_checkpoint_naming=True))


def with_flag(*words):
    sys.argv[1:] = ["--fsdp_safe", *words]
    install()


@pytest.mark.training
def test_a_url_is_never_taken_for_a_folder():
    def job():
        with_flag()
        trainer = make_trainer("out", "single")
        for url in (URL, Path(URL), WITH_SECRET):
            saves = [
                lambda url: make_trainer(url, "single"),
                trainer.save_model,
                trainer._save,
                lambda url: save_state(Accelerator(cpu=True), url),
                lambda url: save_state(named_automatically(url)),
                lambda url: load_state(named_automatically(url)),
                lambda url: Accelerator(cpu=True).save_state(output_dir=url),
                lambda url: named_automatically(url).save_state(),
            ]
            for save in saves:
                assert "the setting remote" in error_of(lambda: save(url))  # noqa: B023
            assert "Download it first" in error_of(lambda: load_pretrained(trainer.model, url))  # noqa: B023
        Accelerator(cpu=True).save_state("stock")

    in_rank(job)
    assert sorted(os.listdir()) == ["out", "stock"]


def from_json(value):
    with_flag()
    Path("arguments.json").write_text(json.dumps({"output_dir": "out", "fsdp_safe_remote": value}))
    HfArgumentParser(TrainingArguments).parse_json_file("arguments.json")


def from_yaml(value):
    Path("config.yaml").write_text(json.dumps({"fsdp_safe_remote": value}))
    flags.from_yaml_files(["train", "config.yaml"])


def from_variable(value):
    os.environ["FSDP_SAFE_REMOTE"] = value
    flags.configured()


WAYS = {
    "config": lambda url: FSDPSafeConfig(remote=url),
    "path": lambda url: FSDPSafeConfig(remote=Path(url)),
    "dataclass": lambda url: FSDPSafeArguments(fsdp_safe_remote=url),
    "flag": lambda url: with_flag(f"--fsdp_safe_remote={url}"),
    "variable": from_variable,
    "json": from_json,
    "yaml": from_yaml,
    "mapping in yaml": lambda url: from_yaml({"url": URL, "key": SECRET}),
    "resume in arguments": lambda url: make_trainer("out", "single", resume_from_checkpoint=url),
    "resume in train": lambda url: make_trainer("out", "single").train(resume_from_checkpoint=url),
    "load_state": lambda url: load_state(Accelerator(cpu=True), url),
}


@pytest.mark.parametrize("way", WAYS)
def test_credentials_in_a_url_are_refused_and_not_repeated(way):
    (outcome,) = launch(lambda: error_of(lambda: WAYS[way](WITH_SECRET)), ranks=1)
    assert outcome.error is None, outcome.log
    assert "a URL must hold no credentials" in outcome.value or way == "mapping in yaml"
    assert SECRET not in outcome.log


@pytest.mark.training
def test_no_secret_reaches_a_log_or_a_file(bucket, monkeypatch):
    def job():
        monkeypatch.setattr("trainer_fsdp_fix.checkpoint.remote.uploader._PAUSE", 0)
        options = {"max_steps": 1, "save_steps": 1, "log_level": "debug"}
        make_trainer("out", "single", data=lambda: models.rows(24), safe={"remote": bucket.url}, **options).train()

    monkeypatch.setenv("AWS_SESSION_TOKEN", TOKEN)
    bucket.inject(Fault(400, "PUT run/checkpoint-1/", times=1, text=error_body("ExpiredToken")))
    (outcome,) = launch(job, ranks=1)
    assert outcome.error is None and "have expired" in outcome.log
    assert "checkpoint-1/training_args.bin" in bucket.paths()
    local = [path.read_bytes() for path in Path("out").rglob("*") if path.is_file()]
    for content in (outcome.log.encode(), *local, *map(bucket.read, bucket.paths())):
        assert not [secret for secret in (SECRET_KEY, KEY_ID, TOKEN) if secret.encode() in content]
