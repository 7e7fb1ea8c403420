"""`plan` and `doctor`."""

import json
import shlex
import sys

import pytest
import torch
from accelerate.commands.launch import launch_command_parser
from torch.distributed.run import parse_args
from transformers import LlamaConfig

from tests.support import models
from tests.support.commands import call, cli
from tests.support.ranks import can_mount, launch, make_read_only, node, run
from tests.support.training import make_trainer
from trainer_fsdp_fix import bundled_config
from trainer_fsdp_fix.cli.main import commands
from trainer_fsdp_fix.hf.fallback import memory_estimate
from trainer_fsdp_fix.hf.fallback.hardware import describe_model
from trainer_fsdp_fix.tools.plan import lora_parameters


def test_plan_for_an_8b_llama_on_four_a40s(tmp_path):
    sizes = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
    LlamaConfig(**sizes, architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    plan = json.loads(cli("plan", tmp_path, "--gpu", "a40", "--gpus", "4", "--json"))
    assert plan["parameters"] == 8_030_261_248
    full = plan["uses"]["full tuning"]
    assert round(full["ways"]["zero2"]["gpu"] / 1e9) == 44
    assert not full["ways"]["ddp"]["fits"]
    assert plan["uses"]["LoRA"]["choice"] == plan["uses"]["inference"]["choice"] == "ddp"
    assert "Use fsdp: accelerate launch --config_file" in cli("plan", tmp_path, "--gpus", "8")
    assert "Did you mean H100?" in cli("plan", tmp_path, "--gpu", "H10", status=2)
    assert "no model config" in cli("plan", tmp_path / "a/b", status=2)


def test_the_launchers_understand_the_lines_for_several_nodes(tmp_path):
    LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    uses = json.loads(cli("plan", tmp_path, "--gpus", "16", "--nodes", "2", "--json"))["uses"]
    full, lora = (shlex.split(uses[use]["launch"].replace("RANK", "1")) for use in ("full tuning", "LoRA"))
    assert (full[:2], lora[0]) == (["accelerate", "launch"], "torchrun")
    args = launch_command_parser().parse_args(full[2:])
    assert (args.num_machines, args.num_processes, args.machine_rank, args.main_process_ip) == (2, 16, 1, "HOST")
    assert (args.config_file, args.module) == (str(bundled_config("fsdp_multi_node")), True)
    args = parse_args(lora[1:])
    assert (args.nnodes, args.nproc_per_node, args.node_rank, args.master_addr) == ("2", "8", 1, "HOST")
    assert (args.training_script, args.module) == ("trainer_fsdp_fix", True)


def test_lora_is_counted_as_peft_makes_it():
    made = models.lora(target_modules="all-linear")
    assert lora_parameters(models.llama(), 3) == sum(
        param.numel() for param in made.parameters() if param.requires_grad
    )


@pytest.mark.parametrize(
    ("backend", "way"), [("ddp", "ddp"), ("fsdp2", "fsdp"), ("zero2", "zero2"), ("zero3", "zero3")]
)
def test_the_estimate_against_measured_state(tmp_path, backend, way):
    def build():
        return models.llama(hidden_size=64, intermediate_size=128, tie_word_embeddings=False)

    def job():
        trainer = make_trainer(tmp_path, backend, model=build, max_steps=1, bf16=backend.startswith("zero"))
        trainer.train()
        run_ = trainer._run
        weights = [weight.data for weight in run_.model().weights]
        halves = [weight.data for weight in run_.model_to_export().weights] if backend.startswith("zero") else []
        slots = [piece.data for piece in run_.optimizer().shards("optimizer")]
        gradients = sum(tensor.numel() for tensor in weights) * (2 if halves else 4)  # They exist only during a step.
        return sum(tensor.nbytes for tensor in (*weights, *halves, *slots)) + gradients

    size = describe_model(build(), 2)
    hardware = memory_estimate.Hardware((), 0, 0, 2, 2)
    assert run(job)[0] == pytest.approx(
        memory_estimate.estimate(way, memory_estimate.ModelSize(size.total, size.total, 0), hardware).gpu, rel=0.02
    )
    on_disk = sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors"))
    assert on_disk == pytest.approx(memory_estimate.checkpoint_size(size), rel=0.02)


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
    assert "with the right values" in results["collective"]
    assert "went on exactly" in results["drill"]


@pytest.mark.skipif(not can_mount(), reason="needs mount namespaces")
def test_doctor_finds_a_read_only_disk(disks):
    statuses, report = doctor_on(disks, lambda: node() and make_read_only(disks.here()))
    assert (statuses, report["verdict"]) == ([1, 1], "not ready: see disks")


def test_help_imports_nothing_slow():
    script = """
import sys
from trainer_fsdp_fix.cli.main import commands
commands.main(["export", "-h"], standalone_mode=False)
assert "torch" not in sys.modules
"""
    assert "--resumable" in call([sys.executable, "-c", script])
