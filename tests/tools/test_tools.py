"""Real training tools, unedited, through `run` on two CPU ranks. `make test-tools` builds their environments."""

import json
import os
import shutil
import sys
from pathlib import Path

import peft
import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BertConfig, BertModel

from tests.support import models
from tests.support.backends import zero_config
from tests.support.commands import ROOT, call, cli
from tests.support.ranks import free_port
from tests.support.training import assert_opens

pytestmark = [pytest.mark.tools, pytest.mark.timeout(1500)]

HERE = Path(__file__).parent
QUIET = {"AXOLOTL_DO_NOT_TRACK": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}
QUIET |= {"WANDB_MODE": "disabled"}
FSDP2 = {"version": 2, "auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
# The highest loss counts as the best, so that the best step is not the last.
BEST = {"load_best_model_at_end": True, "metric_for_best_model": "eval_loss", "greater_is_better": True}
SCHEDULE = {"max_steps": 6, "save_steps": 2, "eval_steps": 2, "logging_steps": 1, "learning_rate": 0.01, **BEST}
ARGUMENTS = {**SCHEDULE, "eval_strategy": "steps", "per_device_train_batch_size": 2, "use_cpu": True, "bf16": False}
ARGUMENTS |= {"report_to": "none", "disable_tqdm": True, "per_device_eval_batch_size": 2}

OPENS = """
import sys, torch, sentence_transformers
loaded = sentence_transformers.SentenceTransformer(sys.argv[1]).encode(["t3 t4 t5"], convert_to_tensor=True)
torch.testing.assert_close(loaded, torch.load(f"{sys.argv[1]}/live.pt"))
"""


@pytest.fixture
def inputs(tmp_path):
    """A tiny Llama with dropout in `base`, and texts that use few of its tokens in `texts.json`."""
    torch.manual_seed(0)
    models.llama(dropout=0.1, max_position_embeddings=64).save_pretrained(tmp_path / "base")
    models.tokenizer(eos_token="t1", bos_token="t2").save_pretrained(tmp_path / "base")
    texts = [" ".join(f"t{3 + token % 9}" for token in row["input_ids"]) for row in models.rows(40)]
    (tmp_path / "texts.json").write_text(json.dumps([{"text": text} for text in texts]))
    return texts


def run_tool(tool, folder, *words, **variables):
    """What `trainer-fsdp-fix run WORDS` prints in a tool's environment. It must exit with 0."""
    home = ROOT / f".venv-{tool}/bin" if tool else Path(sys.executable).parent
    variables |= {"PATH": f"{home}{os.pathsep}{os.environ['PATH']}", "HF_HOME": str(folder / "cache")}
    variables["PYTHONPATH"] = f"{ROOT}{os.pathsep}{HERE / 'cpu_shims' / tool}"
    command = [home / "python", "-m", "trainer_fsdp_fix", "run", *words]
    output = call(command, cwd=folder, timeout=700, **QUIET, **variables)
    assert "had no effect" not in output
    return output


def written(path, settings):
    path.write_text((json.dumps if path.suffix == ".json" else yaml.safe_dump)(settings))
    return path


def check_tool(folder, train, backend="FSDP2", weights="model.safetensors"):
    """Train, then resume in a folder as a stop after step 2 would have left it. Returns the first run's output."""
    whole, parts = folder / "whole", folder / "parts"
    output = train(whole, None)
    assert f"Training with {backend} on 2 ranks" in output
    shutil.copytree(whole / "checkpoint-2", parts / "checkpoint-2")
    assert "Resuming at step 2" in train(parts, str(parts / "checkpoint-2"))
    cli("verify", whole)
    first, last = (load_file(whole / f"checkpoint-{step}" / weights) for step in (2, 6))
    assert not all(torch.equal(first[name], last[name]) for name in last)
    torch.testing.assert_close(load_file(parts / "checkpoint-6" / weights), last, atol=0, rtol=0)
    best = Path(json.loads((whole / "checkpoint-6/trainer_state.json").read_text())["best_model_checkpoint"])
    assert best.name != "checkpoint-6"
    for final in (whole, parts):
        torch.testing.assert_close(load_file(final / weights), load_file(best / weights), atol=0, rtol=0)
    return output, best


def check_language_model(folder, train, has_lora, backend="FSDP2"):
    output, best = check_tool(folder, train, backend, "adapter_model.safetensors" if has_lora else "model.safetensors")
    base = AutoModelForCausalLM.from_pretrained(folder / "base")
    untrained = models.logits_of(base)
    if has_lora:
        logits = models.logits_of(peft.PeftModel.from_pretrained(base, folder / "whole"))
    else:
        logits = models.logits_of(AutoModelForCausalLM.from_pretrained(best))
        assert_opens(folder / "whole", logits)
    assert not torch.allclose(logits, untrained)
    assert "Saves go on in the background." in output
    assert "Saves block" not in output
    assert not list(best.glob("model_state/*.safetensors"))


full_and_lora = pytest.mark.parametrize("has_lora", [False, True], ids=["full", "lora"])


@full_and_lora
def test_trl(tmp_path, inputs, has_lora):
    (tmp_path / "data").mkdir()
    for split in ("train", "test"):
        shutil.copy(tmp_path / "texts.json", tmp_path / f"data/{split}.json")
    launcher = {"distributed_type": "FSDP", "num_processes": 2, "main_process_port": free_port()}
    launcher["fsdp_config"] = {"fsdp_version": 2, "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
    launcher["fsdp_config"] |= {"fsdp_cpu_ram_efficient_loading": False, "fsdp_state_dict_type": "SHARDED_STATE_DICT"}

    def train(folder, checkpoint):
        settings = {**ARGUMENTS, "model_name_or_path": "base", "dataset_name": "data", "output_dir": str(folder)}
        settings |= {"use_peft": has_lora, "lora_r": 3, "dtype": "float32"}
        words = ["--config", written(tmp_path / "sft.yaml", settings), "--fsdp_safe"]
        words += ["--accelerate_config", written(tmp_path / "launcher.yaml", launcher)]
        if checkpoint:
            words += ["--resume_from_checkpoint", checkpoint]
        return run_tool("", tmp_path, "trl", "sft", *words)

    check_language_model(tmp_path, train, has_lora)


@pytest.mark.parametrize(("stage", "has_lora"), [("sft", False), ("sft", True), ("dpo", True)])
def test_llamafactory(tmp_path, inputs, stage, has_lora):
    written(tmp_path / "answers.json", [{"ask": text, "bad": "t30 t31"} for text in inputs])
    columns = {"response": "ask"} if stage == "sft" else {"chosen": "ask", "rejected": "bad"}
    described = {
        "file_name": "answers.json",
        "ranking": stage == "dpo",
        "columns": {"prompt": "ask", "query": None, **columns},
    }
    written(tmp_path / "dataset_info.json", {"texts": described})

    def train(folder, checkpoint):
        settings = {**ARGUMENTS, "model_name_or_path": "base", "output_dir": str(folder), "do_train": True}
        settings |= {"stage": stage, "template": "empty", "cutoff_len": 32, "val_size": 8}
        settings |= {"finetuning_type": "lora" if has_lora else "full", "dataset": "texts", "dataset_dir": "."}
        settings |= {"fsdp": "full_shard auto_wrap", "fsdp_config": FSDP2, "resume_from_checkpoint": checkpoint}
        words = ["llamafactory-cli", "train", written(tmp_path / "x.yaml", settings), "--fsdp_safe"]
        return run_tool("llamafactory", tmp_path, *words, FORCE_TORCHRUN="1", NPROC_PER_NODE="2", FSDP_VERSION="2")

    check_language_model(tmp_path, train, has_lora)


@pytest.mark.parametrize(("version", "has_lora"), [(2, False), (2, True), (1, True)])
def test_axolotl(tmp_path, inputs, version, has_lora):
    def train(folder, checkpoint):
        settings = {**SCHEDULE, "base_model": "base", "output_dir": str(folder), "resume_from_checkpoint": checkpoint}
        settings |= {"datasets": [{"path": "texts.json", "type": "completion"}], "val_set_size": 8, "sequence_len": 32}
        settings |= {"micro_batch_size": 2, "gradient_accumulation_steps": 1, "optimizer": "adamw_torch", "bf16": False}
        settings |= {"float32": True, "dataset_num_proc": 1, "dataloader_num_workers": 0, "fsdp_version": version}
        settings["fsdp_config"] = {
            "auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            "state_dict_type": "SHARDED_STATE_DICT",
        }
        settings["fsdp_config"] |= {"transformer_layer_cls_to_wrap": "LlamaDecoderLayer"}
        if has_lora:
            settings |= {
                "adapter": "lora",
                "lora_r": 3,
                "lora_alpha": 6,
                "lora_dropout": 0.1,
                "lora_target_linear": True,
            }
            settings |= {f"lora_{part}_kernel": False for part in ("mlp", "qkv", "o", "embedding")}  # They need Triton.
        words = ["axolotl", "train", written(tmp_path / "x.yaml", settings | {"fsdp_safe": True})]
        words += ["--launcher", "torchrun", "--", "--nproc-per-node=2", f"--master-port={free_port()}"]
        return run_tool("axolotl", tmp_path, *words, ACCELERATE_USE_CPU="true")

    check_language_model(tmp_path, train, has_lora, "FSDP2" if version == 2 else "FSDP1 FULL_SHARD")


@pytest.mark.parametrize(("backend", "has_lora"), [("FSDP2", False), ("FSDP2", True), ("ZeRO-3", False)])
def test_sentence_transformers(tmp_path, inputs, backend, has_lora):
    sizes = {name: size for name, size in models.SIZES.items() if "token" not in name}
    BertModel(BertConfig(**sizes)).save_pretrained(tmp_path / "bert")
    models.tokenizer().save_pretrained(tmp_path / "bert")
    written(tmp_path / "pairs.json", [{"anchor": text, "positive": text[:11].strip(" t")} for text in inputs])

    def train(folder, checkpoint):
        settings = {**ARGUMENTS, "base": "bert", "data": "pairs.json", "lora": has_lora, "output_dir": str(folder)}
        settings |= {"resume_from_checkpoint": checkpoint}
        if backend == "FSDP2":
            settings |= {"fsdp": True, "fsdp_config": FSDP2 | {"transformer_layer_cls_to_wrap": ["BertLayer"]}}
        else:
            settings["deepspeed"] = zero_config("zero3")
        words = ["torchrun", "--nproc-per-node=2", f"--master-port={free_port()}", HERE / "scripts/embeddings.py"]
        return run_tool(
            "sentence-transformers", tmp_path, *words, written(tmp_path / "x.json", settings), "--fsdp_safe"
        )

    _, best = check_tool(tmp_path, train, backend, "adapter_model.safetensors" if has_lora else "model.safetensors")
    assert "print(similarities)\n# tensor(" in (best / "README.md").read_text()  # The card has run the model.
    call([ROOT / ".venv-sentence-transformers/bin/python", "-c", OPENS, tmp_path / "whole"], cwd=tmp_path, **QUIET)
