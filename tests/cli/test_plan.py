"""The `plan` command."""

import json
import shlex

import pytest
from accelerate.commands.launch import launch_command_parser
from torch.distributed.run import parse_args
from transformers import AutoConfig, HfArgumentParser, LlamaConfig, TrainingArguments

from tests.support import models
from tests.support.commands import cli, invoke
from trainer_fsdp_fix import bundled_config
from trainer_fsdp_fix.hf.fallback.activations import Batch
from trainer_fsdp_fix.hf.fallback.memory_estimate import Hardware, Strategy
from trainer_fsdp_fix.tools import plan as plan_tool
from trainer_fsdp_fix.tools.plan import Recipe, lora_parameters


@pytest.fixture
def llama_8b(tmp_path):
    sizes = {
        "vocab_size": 128256,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
    }
    LlamaConfig(**sizes, architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    return tmp_path


def uses(*words):
    status, output = invoke("plan", *words, "--json")
    assert status == 0, output
    return json.loads(output)["uses"]


def training_arguments(launch):
    """What the script's parser makes of a launch line."""
    words = shlex.split(launch)
    flags = ["--output_dir", "out", "--use_cpu", *words[words.index("...") + 1 : words.index("--fsdp_safe")]]
    return HfArgumentParser(TrainingArguments).parse_args(flags)


def test_plan_for_an_8b_llama_on_four_a40s(llama_8b):
    plan = json.loads(cli("plan", llama_8b, "--gpu", "a40", "--gpus", "4", "--json"))
    assert plan["parameters"] == 8_030_261_248
    full = plan["uses"]["full tuning"]
    assert (full["choice"], full["activation_checkpointing"]) == ("fsdp", True)
    assert training_arguments(full["launch"]).gradient_checkpointing
    assert [way for way, needed in full["ways"].items() if not needed["fits"]] == ["ddp", "zero2"]
    assert "FSDP keeps whole gradients (16.1 GB)" in full["notes"][0]
    assert "Offload is slow: at each step a GPU moves 12.0 GB" in full["notes"][1]
    assert plan["uses"]["LoRA"]["choice"] == plan["uses"]["inference"]["choice"] == "ddp"
    assert not plan["uses"]["LoRA"]["activation_checkpointing"]
    assert "Use fsdp: accelerate launch --config_file" in cli("plan", llama_8b, "--gpus", "8")
    assert "Did you mean H100?" in invoke("plan", llama_8b, "--gpu", "H10")[1]
    assert invoke("plan", llama_8b, "--gpu-memory", "inf")[0] == 2
    assert "no model config" in cli("plan", llama_8b / "a/b", status=2)


def test_near_the_line_it_is_tight_and_still_better_than_offload(llama_8b):
    full = uses(llama_8b, "--no-activation-checkpointing")["full tuning"]
    assert (full["choice"], full["ways"]["fsdp"]["verdict"], full["ways"]["fsdp"]["fits"]) == ("fsdp", "tight", True)
    assert "--activation-checkpointing" in full["notes"][0]
    longer = uses(llama_8b, "--no-activation-checkpointing", "--seq-length", 1536, "--batch-size", 2)["full tuning"]
    assert longer["ways"]["fsdp"]["activations"] == 1.5 * full["ways"]["fsdp"]["activations"]
    assert (longer["choice"], longer["ways"]["fsdp"]["verdict"]) == ("zero3_offload", "no")


def test_with_accumulation_fsdp_is_told_to_sync_each_batch(llama_8b):
    full = uses(llama_8b, "--accumulation", 8)["full tuning"]
    args = training_arguments(full["launch"])
    assert (full["choice"], args.gradient_accumulation_steps) == ("fsdp", 8)
    assert json.loads(args.accelerator_config) == {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
    assert uses(llama_8b, "--accumulation", 8, "--no-sync-each-batch")["full tuning"]["choice"] == "zero3"


def test_smaller_types(llama_8b):
    pure = uses(llama_8b, "--pure-bf16", "--gpus", 1, "--gpu", "H100")
    assert round(pure["full tuning"]["ways"]["ddp"]["gpu"] / 8.03e9) == 8
    assert not training_arguments(pure["full tuning"]["launch"]).bf16
    assert round(pure["QLoRA"]["ways"]["ddp"]["gpu"] / 1e9) == 6
    low_bit = uses(llama_8b, "--optimizer-8bit", "--gpus", 1, "--gpu", "H200")["full tuning"]
    assert round(low_bit["ways"]["ddp"]["gpu"] / 8.03e9) == 10
    assert training_arguments(low_bit["launch"]).optim == "adamw_bnb_8bit"


@pytest.mark.parametrize("model_type", ["gemma4_text", "zamba", "wav2vec2-bert", "vit", "mamba"])
def test_models_with_sizes_by_layer_tied_layers_or_no_vocabulary(tmp_path, model_type):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    for use in uses(tmp_path).values():
        assert all(0 < needed["gpu"] <= needed["peak"] and needed["activations"] for needed in use["ways"].values())


@pytest.mark.core
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hidden_size", "4096"),
        ("intermediate_size", "14,336"),
        ("vocab_size", None),
        ("num_hidden_layers", None),
        ("num_hidden_layers", -1),
        ("num_hidden_layers", 10**9),
        ("num_attention_heads", 32.5),
    ],
)
def test_a_bad_value_in_the_config_is_named(llama_8b, key, value):
    path = llama_8b / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: value}))
    status, output = invoke("plan", llama_8b)
    assert status == 2
    assert key in output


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
    assert "/my files/$(x)/config" in shlex.split(plan_tool.launch_command(strategy, hardware, Recipe(Batch(1, 1))))
