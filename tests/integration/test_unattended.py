"""An unedited script with `--fsdp_safe_unattended`, under launchers that start it again."""

import re
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, set_seed

from tests.support import models
from tests.support.commands import finish
from tests.support.ranks import failure, free_port, launch, run
from tests.support.training import assert_opens, names_in
from trainer_fsdp_fix.cli.main import commands

pytestmark = pytest.mark.integration

SCRIPT = Path(__file__).with_name("scripts") / "with_faults.py"
ENDING = {"README.md", "eval_results.json", "model.safetensors", "train_results.json", "trainer_state.json"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    set_seed(0)
    models.llama(dropout=0.1).save_pretrained(folder)
    return folder


def command(base, out, *options):
    """What follows `python -m trainer_fsdp_fix`."""
    words = ["run", SCRIPT, "--model_name_or_path", base, "--output_dir", out, "--use_cpu", "--report_to", "none"]
    words += ["--fsdp", "full_shard auto_wrap", "--max_steps", 9, "--learning_rate", 0.01, "--disable_tqdm", "true"]
    return [str(word) for word in (*words, "--dataloader_num_workers", 1, "--fsdp_safe_unattended", *options)]


def forked(words):
    """A job for `run`, which saves the imports of a new process."""
    return lambda: commands.main(words, standalone_mode=False)


@pytest.fixture(scope="module")
def whole(base, tmp_path_factory):
    """The logits of the uninterrupted run's model."""
    out = tmp_path_factory.mktemp("whole")
    run(forked(command(base, out)))
    logits = models.logits_of(AutoModelForCausalLM.from_pretrained(out))
    assert not torch.equal(logits, models.logits_of(AutoModelForCausalLM.from_pretrained(base)))
    return logits


@pytest.fixture
def plan_faults(tmp_path, monkeypatch):
    monkeypatch.setenv("FAULTS", str(tmp_path))
    return lambda *names: [(tmp_path / name).touch() for name in names]


@pytest.mark.slow
def test_torchrun_restarts_two_nodes_after_a_signal_and_after_an_error(tmp_path, base, whole, plan_faults):
    plan_faults("TERM-2", "error-7")
    agent = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=2", "--rdzv-backend=c10d"]
    agent += [f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1", "-m", "trainer_fsdp_fix"]
    agent += command(base, tmp_path / "out")
    nodes = finish(agent, agent)
    output = "".join(node.stdout for node in nodes)  # Either may have rank 0.

    assert [node.returncode for node in nodes] == [0, 0], output
    assert len(re.findall("Training with FSDP.* on 2 ranks", output)) == 3
    assert "Stopped at step 2 of 9. Exiting with status 75." in output
    assert "MemoryError: out of memory" in output
    assert output.count("Final model written") == 1
    assert set(names_in(tmp_path / "out")) >= ENDING | {"checkpoint-2", "checkpoint-6"}
    assert_opens(tmp_path / "out", whole, tolerance=0)


@pytest.mark.slow
def test_a_requeue_loop_sees_75_until_the_work_is_done(tmp_path, base, whole, plan_faults):
    """One process for each rank and no launcher, as under `srun`."""

    def job():
        line = [sys.executable, "-m", "trainer_fsdp_fix", *command(base, tmp_path / "out")]
        common = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
        tasks = (["setsid", "env", f"RANK={rank}", f"LOCAL_RANK={rank}", *line] for rank in (0, 1))
        return finish(*tasks, MASTER_PORT=str(free_port()), **common)

    plan_faults("TERM-5")
    stopped = job()
    assert [rank.returncode for rank in stopped] == [75, 75], stopped[1].stdout
    assert names_in(tmp_path / "out") == ["checkpoint-5"]
    finished = launch(forked(command(base, tmp_path / "out")))
    assert [rank.error for rank in finished] == [None, None], finished[0].log
    assert "Training with FSDP" in finished[0].log
    assert "Resuming at step 5 of 9" in finished[0].log
    assert set(names_in(tmp_path / "out")) >= ENDING
    assert_opens(tmp_path / "out", whole, tolerance=0)


@pytest.mark.core
def test_a_job_that_was_killed_before_its_first_checkpoint_gets_past_the_guard(tmp_path, base, whole, plan_faults):
    """It has left TensorBoard's folder, and the script refuses any folder that has files and no checkpoint."""
    words = command(base, tmp_path / "out", "--report_to", "tensorboard")
    plan_faults("KILL-2", "TERM-3")
    assert launch(forked(words))[1].error == "died"
    (tmp_path / "out/notes.txt").touch()
    assert "has files and no checkpoint" in launch(forked(words))[0].error  # It may end before rank 1 has connected.

    (tmp_path / "out/notes.txt").unlink()
    assert failure(forked(words)) == "SystemExit: 75"
    last = launch(forked(words))
    assert [rank.error for rank in last] == [None, None]
    assert "Resuming at step 3 of 9" in last[0].log
    assert_opens(tmp_path / "out", whole, tolerance=0)
