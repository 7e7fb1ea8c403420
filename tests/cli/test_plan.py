"""The `plan` command."""

import json
import shlex

import pytest
from accelerate.commands.launch import launch_command_parser
from torch.distributed.run import parse_args
from transformers import LlamaConfig

from tests.support import models
from tests.support.commands import cli
from trainer_fsdp_fix import bundled_config
from trainer_fsdp_fix.hf.fallback.memory_estimate import Hardware, Strategy
from trainer_fsdp_fix.tools import plan as plan_tool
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


@pytest.mark.parametrize("strategy", [Strategy.FSDP, Strategy.ZERO2])
def test_a_path_in_the_launch_line_is_one_word(monkeypatch, strategy):
    monkeypatch.setattr(plan_tool, "bundled_config", lambda name: "/my files/$(x)/config")
    hardware = Hardware(gpu_names=("A40",), gpu_memory=1, host_memory=1, ranks=4, ranks_per_node=4)
    assert "/my files/$(x)/config" in shlex.split(plan_tool.launch_command(strategy, hardware))
