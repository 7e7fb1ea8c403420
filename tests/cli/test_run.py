"""`run` with commands that start other processes."""

import json
import os
import signal
import subprocess
import sys

import pytest
import torch
from transformers import Trainer

from tests.support import models
from tests.support.commands import ROOT, call, cli, finish, invoke, torchrun
from tests.support.ranks import run
from tests.support.training import assert_opens, catch_logs, make_trainer
from trainer_fsdp_fix import flags
from trainer_fsdp_fix.hf import install

pytestmark = pytest.mark.integration

RUN = [sys.executable, "-m", "trainer_fsdp_fix", "run"]
# Stands in for transformers, which takes seconds to import.
FAKE_TRAINER = "class Trainer:\n    def train(self): print('trained')"
REPORTS = """
import json, sys
flags = sys.modules["trainer_fsdp_fix.flags"]
print("got", json.dumps([flags.is_on(), flags.requested(), sys.argv[1:]]))
"""
STARTS = "import subprocess, sys; subprocess.run([sys.executable, *sys.argv[1:]], check=True)"
ALPACA = """
import sys, torch, transformers
base, folder = sys.argv[1:]
args = transformers.TrainingArguments(
    folder, max_steps=2, learning_rate=0.1, use_cpu=True, report_to=[], fsdp="full_shard", fsdp_config={"version": 2}
)
rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 32
trainer = transformers.Trainer(transformers.AutoModelForCausalLM.from_pretrained(base), args, train_dataset=rows)
trainer.train()
torch.save(trainer.model(torch.load(f"{base}/probe.pt")).logits.detach(), f"{base}/logits-{args.process_index}.pt")
state_dict = trainer.model.state_dict()
if args.should_save:
    trainer._save(folder, state_dict={name: value.cpu() for name, value in state_dict.items()})
torch.distributed.destroy_process_group()
"""


def started(folder, *words, **variables):
    """The finished `run`, with the commands in `folder` on the path."""
    variables = {"PYTHONPATH": str(ROOT), "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"} | variables
    return finish([*RUN, *words], cwd=folder, **variables)[0]


def command(path, text, interpreter=sys.executable):
    path.write_text(f"#!{interpreter}\n{text}")
    path.chmod(0o755)


def reported(process):
    assert process.returncode == 0, process.stdout
    return json.loads(process.stdout.partition("got ")[2].splitlines()[0])


@pytest.mark.slow
def test_the_ranks_of_torchrun_are_protected_and_may_end_as_alpaca_does(tmp_path):
    models.llama().save_pretrained(tmp_path / "base")
    torch.save(models.PROBE, tmp_path / "base/probe.pt")
    (tmp_path / "train.py").write_text(ALPACA)
    process = started(tmp_path, "torchrun", *torchrun(2)[3:], "train.py", "base", "out", "--fsdp_safe")
    assert process.returncode == 0, process.stdout
    assert "Training with FSDP2 on 2 ranks" in process.stdout
    assert "had no effect" not in process.stdout
    assert "checkpoint-2: good" in cli("verify", tmp_path / "out")
    assert_opens(tmp_path / "out", torch.load(tmp_path / "base/logits-1.pt"))


def test_settings_reach_a_grandchild_as_text(tmp_path):
    (tmp_path / "bin").mkdir()
    command(tmp_path / "bin/tool", STARTS)
    (tmp_path / "tool").mkdir()  # Such as the tool's own checkout.
    (tmp_path / "x.yaml").write_text("fsdp_safe_timeout: 5\nfsdp_safe_copies: 3\nother: 1")
    odd = "$(touch made) \"'; A40"
    words = ["-c", STARTS, "-c", REPORTS, "x.yaml", "--fsdp_safe_timeout", "7", "--fsdp_safe_time_limit", "none"]
    path = f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"
    process = started(tmp_path, "tool", *words, "--fsdp_safe_fallback_gpus", odd, PATH=path)
    settings = {"timeout": 7, "copies": 3, "time_limit": None, "fallback_gpus": odd}
    assert reported(process) == [True, {f"fsdp_safe_{name}": value for name, value in settings.items()}, ["x.yaml"]]
    assert process.stdout.count("had no effect") == 1


def test_nothing_is_reported_once_a_child_has_used_the_flag(tmp_path):
    child = "from trainer_fsdp_fix import flags; flags.note_honoured()"
    (tmp_path / "tmp").mkdir()
    process = started(tmp_path, "python", "-c", STARTS, "-c", child, "--fsdp_safe", TMPDIR=str(tmp_path / "tmp"))
    assert (process.returncode, process.stdout) == (0, "")
    assert not list(tmp_path.glob("tmp/fsdp-safe-*"))


def test_a_shell_script_may_give_the_flag_and_keeps_its_sitecustomize_and_its_status(tmp_path):
    (tmp_path / "reports.py").write_text(REPORTS)
    (tmp_path / "sitecustomize.py").write_text("import sys; print('customised', sys.argv[0])")
    command(tmp_path / "job", "python reports.py --fsdp_safe\nexit 3", "/bin/sh")
    process = started(tmp_path, "./job", PYTHONPATH=f"{ROOT}{os.pathsep}{tmp_path}")
    assert process.returncode == 3
    assert 'customised reports.py\ngot [true, {"fsdp_safe": true}, []]' in process.stdout


def test_the_command_gets_the_signals():
    process = subprocess.Popen(
        [*RUN, "sh", "-c", "trap 'exit 75' USR1; echo; while :; do sleep 0.05; done"], cwd=ROOT, stdout=subprocess.PIPE
    )
    try:
        process.stdout.readline()
        process.send_signal(signal.SIGUSR1)
        assert process.wait(20) == 75
    finally:
        process.kill()


def test_install_passes_the_flag_on_only_if_it_is_on(tmp_path):
    child = "import sys; print('trainer_fsdp_fix.flags' in sys.modules)"
    script = [sys.executable, "-c", f"import trainer_fsdp_fix; trainer_fsdp_fix.install()\n{STARTS}", "-c", child]
    assert call(script).split() == ["False"]
    assert call([*script, "--fsdp_safe"]).split()[0] == "True"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["other/bin/python", "train.py", "--fsdp_safe"], "Install trainer_fsdp_fix into that environment"),
        (["sh", "-c", "python train.py --fsdp_safe_timout 1"], "Did you mean fsdp_safe_timeout?"),
        (["other/bin/python", "train.py"], None),
    ],
)
def test_a_child_that_cannot_follow_the_flag_does_not_train(tmp_path, words, message):
    call([sys.executable, "-m", "venv", "--without-pip", tmp_path / "other"])
    (tmp_path / "transformers").mkdir()
    (tmp_path / "transformers/__init__.py").touch()
    (tmp_path / "transformers/trainer.py").write_text(FAKE_TRAINER)
    (tmp_path / "train.py").write_text("from transformers.trainer import Trainer\nprint('imported'); Trainer().train()")
    start = f"import sys; sys.path.insert(0, {str(ROOT)!r}); from trainer_fsdp_fix.cli.main import main; main()"
    (process,) = finish([sys.executable, "-c", start, "run", *words], cwd=tmp_path, PYTHONPATH="")
    assert "imported" in process.stdout
    assert ("trained" in process.stdout) == (process.returncode == 0) == (message is None)
    assert message is None or message in process.stdout


@pytest.mark.parametrize(
    "words", [["python", "-u", "-I", "x.py"], ["env", "PYTHONPATH=src", "torchrun", "x.py"], ["isolated"]]
)
def test_a_command_that_would_drop_the_flag_is_refused(tmp_path, monkeypatch, words):
    command(tmp_path / "isolated", "", f"{sys.executable} -E")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert "would not reach the training script" in cli("run", *words, "--fsdp_safe", status=2)


@pytest.mark.parametrize(("value", "warns"), [("src", True), ("src:$PYTHONPATH", False)])
def test_a_shell_script_that_replaces_pythonpath_gets_a_warning(tmp_path, value, warns):
    (tmp_path / "job.sh").write_text(f"export PYTHONPATH={value}")
    process = started(tmp_path, "sh", "job.sh", "--fsdp_safe")
    assert process.returncode == 0
    assert ("does not reach what job.sh starts" in process.stdout) == warns


@pytest.mark.parametrize(("words", "warns"), [([], True), (["--fsdp_safe", "false"], False)])
def test_run_without_the_flag_says_so_before_training(tmp_path, words, warns):
    def job():
        (tmp_path / "empty.py").touch()
        invoke("run", tmp_path / "empty.py", *words)
        warnings = catch_logs("WARNING")
        assert type(make_trainer(tmp_path, "single", cls=Trainer)) is Trainer
        return warnings

    assert any("--fsdp_safe was not given" in text for text in run(job, 1)[0]) == warns


def test_a_rank_that_uses_save_state_has_used_the_flag():
    def rank_of_a_loop():
        from trainer_fsdp_fix import save_state  # noqa: F401

        install._warn_if_unused(os.getpid())  # A forked rank runs no exit handlers.

    def launcher():
        sys.argv[1:] = ["--fsdp_safe"]
        install.install()
        before = flags.was_honoured()
        run(rank_of_a_loop, 1)
        return before, flags.was_honoured()

    assert run(launcher, 1) == [(False, True)]
