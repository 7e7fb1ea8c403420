"""Two processes in one folder: a second job, or a reader."""

import json
import os
import shutil
import signal

import pytest
from accelerate.utils import ProjectConfiguration

from tests.support import models
from tests.support.commands import cli, invoke
from tests.support.loops import Loop
from tests.support.pause import Pause
from tests.support.ranks import failure, launch, rank, run
from tests.support.training import At, assert_opens, names_in, reference, train, trained
from trainer_fsdp_fix import load_state, save_state
from trainer_fsdp_fix.checkpoint.lifecycle import recovery
from trainer_fsdp_fix.storage import owner

pytestmark = pytest.mark.training

OPTIONS = {"save_steps": 1, "save_total_limit": 1}


@pytest.mark.parametrize(
    ("event", "path", "async_save"),
    [
        ("open", "checkpoint-1/config.json", False),
        ("open", "checkpoint-3/model.safetensors", True),
        ("open", "checkpoint-3/.fsdp_safe.json.new", False),
        ("os.rename", "/checkpoint-3", False),
        ("os.rename", "out/checkpoint-2", True),
    ],
    ids=["loading", "writing", "before the manifest", "before the rename", "before pruning"],
)
def test_an_older_job_that_wakes_up_changes_nothing_and_stops(tmp_path, event, path, async_save):
    out, pause = tmp_path / "out", Pause(tmp_path)
    reference(out, "fsdp2", max_steps=9, stop=1, **OPTIONS)

    def older():
        if rank() == 0:
            pause.before(event, path)
        return train(out, "fsdp2", resume=True, max_steps=9, safe={"async_save": async_save}, **OPTIONS)

    def newer():
        results = trained(out, "fsdp2", resume=True, max_steps=9, stop=5, **OPTIONS)
        return results, {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}

    outcomes, (results, files) = pause.run(older, newer)
    assert all(outcome.error.startswith("TakenOverError") for outcome in outcomes), outcomes[0].error
    assert {path: path.read_bytes() for path in out.rglob("*") if path.is_file()} == files
    assert names_in(out) == ["checkpoint-5"]
    assert_opens(out / "checkpoint-5", results[0].logits)


def test_an_older_job_stops_even_if_the_newer_one_has_saved_nothing(tmp_path):
    out, pause = tmp_path / "out", Pause(tmp_path)

    def older():
        return train(out, "single", given={"callbacks": [At(5, lambda _: pause.now())]}, safe={"async_save": False})

    def newer():
        assert "a job is training in" in cli("prune", out, "--limit", 1, status=2)
        trained(out, "single", resume=True, stop=3)

    (outcome,), _ = pause.run(older, newer, ranks=1)
    assert "another job has started" in outcome.error
    assert [name for name in names_in(out) if name.startswith("checkpoint")] == ["checkpoint-3"]


def test_a_script_may_empty_its_own_folder(tmp_path):
    empty = At(4, lambda _: shutil.rmtree(tmp_path / "out"))
    trained(tmp_path / "out", "single", given={"callbacks": [empty]}, safe={"async_save": False})
    assert names_in(tmp_path / "out") == ["checkpoint-6"]


def loop_in(folder, automatic):
    project = ProjectConfiguration(str(folder), automatic_checkpoint_naming=automatic, total_limit=1)
    return Loop("single", [models.llama], project_config=project), None if automatic else folder / "state"


@pytest.mark.parametrize("automatic", [False, True])
def test_an_older_custom_loop_stops(tmp_path, automatic):
    pause = Pause(tmp_path)

    def job(is_older):
        loop, folder = loop_in(tmp_path / "out", automatic)
        if not is_older:
            load_state(loop.accelerator, folder)
        loop.epoch()
        saved = save_state(loop.accelerator, folder)
        if is_older:
            pause.now()
            save_state(loop.accelerator, folder)
        return saved, models.logits_of(loop.parts[0][0])

    (outcome,), ((saved, logits),) = pause.run(lambda: job(True), lambda: run(lambda: job(False), 1), ranks=1)
    assert outcome.error.startswith("TakenOverError")
    assert_opens(saved, logits)
    assert names_in(saved.parent) == [saved.name]


@pytest.mark.parametrize(
    ("automatic", "event", "path", "epochs"),
    [
        (False, "open", "optimizer/rank-00000.safetensors", 1),
        (True, "open", "optimizer/rank-00000.safetensors", 1),
        (False, "os.rename", "in-place/config.json", 2),
    ],
    ids=["one folder", "automatic names", "stuck in its commit on another machine"],
)
def test_load_state_leaves_another_jobs_save_alone(tmp_path, monkeypatch, automatic, event, path, epochs):
    pause = Pause(tmp_path)

    def writer():
        loop, folder = loop_in(tmp_path / "out", automatic)
        loop.epoch()
        save_state(loop.accelerator, folder)
        loop.epoch()
        pause.before(event, path)
        return save_state(loop.accelerator, folder), models.logits_of(loop.parts[0][0])

    def reader():
        monkeypatch.setattr(owner, "_machine", lambda: "another")
        monkeypatch.setattr(recovery, "_PATIENCE_SECONDS", 0.2)
        loop, folder = loop_in(tmp_path / "out", automatic)
        load_state(loop.accelerator, folder)
        return len(loop.history.losses)

    (outcome,), steps = pause.run(writer, lambda: run(reader, 1), ranks=1)
    assert (outcome.error, steps) == (None, [2 * epochs])
    assert_opens(*outcome.value)
    cli("verify", outcome.value[0])


def test_load_state_reads_again_if_a_save_replaces_the_files_after_they_were_checked(tmp_path):
    pause = Pause(tmp_path)

    def save(epochs):
        loop, folder = loop_in(tmp_path / "out", False)
        for _ in range(epochs):
            loop.epoch()
        save_state(loop.accelerator, folder)
        return len(loop.history.losses), models.logits_of(loop.parts[0][0]).tolist()

    def reader():
        loop, folder = loop_in(tmp_path / "out", False)
        loop.accelerator.register_load_state_pre_hook(lambda *_: pause.now())
        load_state(loop.accelerator, folder)
        return len(loop.history.losses), models.logits_of(loop.parts[0][0]).tolist()

    run(lambda: save(1), 1)
    (outcome,), (saved,) = pause.run(reader, lambda: run(lambda: save(2), 1), ranks=1)
    assert outcome.value == saved


def test_inspect_and_verify_find_no_fault_beside_a_healthy_run(tmp_path):
    out, pause, done = tmp_path / "out", Pause(tmp_path), tmp_path / "done"

    def writer():
        options = {"save_steps": 1, "save_total_limit": 2, "safe": {"keep_resumable": 1}}
        train(out, "single", max_steps=60, given={"callbacks": [At(2, lambda _: pause.now())]}, **options)
        done.touch()

    def look():
        states = set()
        while not done.exists():
            for command in ("inspect", "verify"):
                status, output = invoke(command, out, "--json")
                assert status == 0, output
                states.update(row["state"] for row in json.loads(output))
                pause.end()
        return states

    (outcome,), (states,) = pause.run(writer, lambda: run(look, 1, timeout=60), ranks=1)
    assert (outcome.error, states) == (None, {"whole", "weights only", "being written"})


def test_a_job_that_cannot_open_its_checkpoint_lets_the_older_one_go_on(tmp_path):
    out, pause = tmp_path / "out", Pause(tmp_path)

    def older():
        return train(out, "single", given={"callbacks": [At(5, lambda _: pause.now())]}, safe={"async_save": False})

    (outcome,), error = pause.run(older, lambda: failure(lambda: train(out, "single", resume=out / "typo"), 1), ranks=1)
    assert "Check the path" in error
    assert_opens(out / "checkpoint-6", outcome.value.logits)


def test_a_job_that_is_killed_before_its_first_save_leaves_the_folder_empty(tmp_path):
    die = At(2, lambda _: os.kill(os.getpid(), signal.SIGKILL))
    assert launch(lambda: train(tmp_path, "single", given={"callbacks": [die]}), 1)[0].error == "died"
    assert names_in(tmp_path) == []
