"""The manual's links, Python blocks and commands."""

import dataclasses
import os
import re
import shlex
import sys

import pytest
import torch
import torch.distributed as dist
import yaml
from torch.distributed.run import parse_args
from transformers import HfArgumentParser, TrainingArguments

from tests.support import models
from tests.support.backends import arguments_for, live_backend
from tests.support.commands import ROOT, call, cli, finish
from tests.support.ranks import free_port, run
from trainer_fsdp_fix import FSDPSafeConfig, backends, enable_cpu_sharding, flags
from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.checkpoint.manager import CheckpointManager
from trainer_fsdp_fix.checkpoint.state.model_weights import ModelWeights
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.registry import job_ranks

pytestmark = pytest.mark.integration

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language, pages=PAGES):
    pattern = re.compile(f"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return {f"{page.stem}-{n}": text for page in pages for n, text in enumerate(pattern.findall(page.read_text()))}


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            slugs = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert not anchor or anchor in slugs, (page, anchor)
    assert all(f"](docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])


def test_the_table_of_settings_has_the_real_defaults():
    rows = re.findall(r"^\| `(\w+)` \| `(.*?)` \|", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    assert {name: eval(default) for name, default in rows} == dataclasses.asdict(FSDPSafeConfig())
    assert len(rows) == len(flags.FLAGS) - 1


@pytest.mark.parametrize("block", blocks("python").values(), ids=blocks("python"))
def test_python(tmp_path, monkeypatch, block):
    """Each block runs on two ranks, as under an FSDP2 launch, with the names that it takes for granted."""
    monkeypatch.chdir(tmp_path)
    models.llama().save_pretrained("base")

    def job():
        sys.argv[1:] = ["--output_dir", "out", "--fsdp_safe_copies", "1"]
        os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_AUTO_WRAP_POLICY="TRANSFORMER_BASED_WRAP")
        enable_cpu_sharding()
        args = TrainingArguments("out", max_steps=2, use_cpu=True, report_to=[], **arguments_for("fsdp2"))
        torch.manual_seed(0)
        names = {"model": models.llama(), "args": args, "data": models.rows(), "name": "base"}
        names["batch"] = {"input_ids": models.PROBE, "labels": models.PROBE}
        exec(block, names)
        return live_backend(names["trainer"].model if "trainer" in names else names["model"])

    trains = ".train()" in block
    assert run(job) == ["FSDP2" if trains or ".prepare(" in block else "unsharded"] * 2
    assert (tmp_path / "out/checkpoint-2/fsdp_safe.json").exists() == trains


@pytest.mark.slow
def test_the_readmes_run_from_fsdp_to_zero_and_then_the_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("README.md", "configs", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    (script,) = (block for block in blocks("sh").values() if block.startswith("job="))
    script = script.replace("--fsdp_safe", "--fsdp_safe --use_cpu --log_level info")
    output = call(["bash", "-ec", script], cwd=tmp_path, PET_MASTER_PORT=str(free_port()))
    assert re.search("Training with FSDP2 on 2 .*Loaded .*checkpoint-2.*Training with ZeRO-2", output, re.DOTALL)
    lines = "".join(blocks("sh", [ROOT / "docs/commands.md"]).values()).splitlines()
    outputs = "".join(cli(*shlex.split(line)[1:]) for line in lines)
    assert all(text in outputs for text in ("ZeRO-2", "checkpoint-4: good", "Wrote", "Use ddp", "Verdict: ready"))


# Stand-ins for a cluster's programs. Each notes its call. Training saves if `$SAVES` is set, and ends with `$STATUS`.
CLUSTER = {
    "hostname": "echo node-a",
    "scontrol": 'echo "$@" > requeued',
    "srun": 'while [[ $1 == --* ]]; do shift; done; SLURM_PROCID=5 SLURM_LOCALID=1 exec "$@"',
    "python": """echo "$RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR" > place
        if [[ $3 == doctor ]]; then exit "${DOCTOR_STATUS:-0}"; fi
        exec torchrun "$@"
    """,
    "torchrun": """printf '%s\\n' "$@" > arguments
        if [[ $SAVES ]]; then mkdir out/checkpoint-2; fi
        if [[ $STATUS != evicted ]]; then exit "$STATUS"; fi
        trap 'sleep 0.1; touch saved; exit 1' TERM
        until grep -q 'SigCgt.*[4-7c-f]...$' /proc/$PPID/status; do sleep 0.01; done  # The recipe traps SIGTERM.
        kill $PPID
        while true; do sleep 0.01; done
    """,
}


def run_recipe(script, folder, **variables):
    """Return a recipe's exit status, in a folder in which an earlier job has left `out/checkpoint-1`."""
    (folder / "out/checkpoint-1").mkdir(parents=True)
    for name, text in CLUSTER.items():
        (folder / name).write_text(f"#!/bin/bash\n{text}\n")
        (folder / name).chmod(0o755)
    path = f"{folder}:{os.environ['PATH']}"
    return finish(["bash", "-c", script], cwd=folder, timeout=60, PATH=path, **variables)[0].returncode


def run_slurm_recipe(folder, **variables):
    (recipe,) = (text for text in blocks("sh", [ROOT / "docs/slurm.md"]).values() if "#SBATCH" in text)
    job = {"SLURM_JOB_ID": "77", "SLURM_NTASKS": "8", "SLURM_NTASKS_PER_NODE": "4"}
    return run_recipe(recipe.replace("/scratch/$USER/run-1", "out"), folder, **job, **variables)


def assert_trains_unattended(words):
    assert words[:2] == ["run", "train.py"]
    ours, others = flags.take_from(words[2:])
    assert flags.apply(ours, FSDPSafeConfig()).unattended
    assert HfArgumentParser(TrainingArguments).parse_args(others).output_dir == "out"


@pytest.mark.parametrize(
    ("status", "saves", "requeues"),
    [(0, "yes", False), (75, "", True), (143, "", True), (1, "yes", True), (1, "", False)],
)
def test_the_slurm_recipe_requeues_while_that_can_help(tmp_path, status, saves, requeues):
    assert run_slurm_recipe(tmp_path, STATUS=str(status), SAVES=saves) == status
    assert [path.read_text() for path in tmp_path.glob("requeued")] == (["requeue 77\n"] if requeues else [])
    assert (tmp_path / "place").read_text() == "5 1 8 4 node-a\n"
    assert_trains_unattended((tmp_path / "arguments").read_text().splitlines()[2:])


def test_the_slurm_recipe_does_not_train_on_nodes_that_are_not_ready(tmp_path):
    assert run_slurm_recipe(tmp_path, DOCTOR_STATUS="1") == 1
    assert not (tmp_path / "arguments").exists()
    assert not (tmp_path / "requeued").exists()


@pytest.mark.parametrize(
    ("status", "saves", "expected"), [("0", "yes", 0), ("1", "yes", 75), ("1", "", 1), ("evicted", "", 75)]
)
def test_the_kubernetes_recipe_exits_with_75_while_a_new_pod_can_help(tmp_path, status, saves, expected):
    (manifest,) = blocks("yaml", [ROOT / "docs/kubernetes.md"]).values()
    service, job = yaml.safe_load_all(manifest)
    (container,) = job["spec"]["template"]["spec"]["containers"]
    variables = {"OUT": "out", "JOB_COMPLETION_INDEX": "1", "STATUS": status, "SAVES": saves}
    assert run_recipe(container["args"][0], tmp_path, **variables) == expected
    assert (tmp_path / "saved").exists() == (status == "evicted")
    launch = parse_args((tmp_path / "arguments").read_text().splitlines())
    assert (int(launch.nnodes), launch.node_rank) == (job["spec"]["completions"], 1)
    assert launch.master_addr == f"{job['metadata']['name']}-0.{service['metadata']['name']}"
    assert_trains_unattended(launch.training_script_args)


def test_the_example_backend_saves_shards_that_one_process_loads(tmp_path):
    (source,) = (block for block in blocks("py").values() if "class EvenBackend" in block)
    names = {**vars(backends.base), **vars(backends.replicated), "dist": dist}
    exec(source, names)
    whole = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.BatchNorm1d(5)).eval()

    def job():
        dist.init_process_group("gloo")
        for param in whole.parameters():
            param.full_shape, param.data = tuple(param.shape), param.data.flatten().chunk(2)[dist.get_rank()].clone()
        CheckpointManager(job_ranks(30)).save(tmp_path / "saved", [ModelWeights("model", names["EvenBackend"](whole))])

    run(job)
    loaded, manager = (
        torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.BatchNorm1d(5)).eval(),
        CheckpointManager(Ranks()),
    )
    manager.load(manager.open(tmp_path / "saved"), [ModelWeights("model", backend_of(loaded))])
    assert torch.equal(loaded(torch.eye(3)), whole(torch.eye(3)))
