"""The examples, through real launchers."""

import json
import re
import runpy
import shutil
import string
import sys
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.decoders import Fuse
from tokenizers.models import BPE
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast, set_seed

from tests.support import models
from tests.support.commands import ACCELERATE, ROOT, call, torchrun
from tests.support.ranks import free_port, run
from trainer_fsdp_fix import bundled_config

pytestmark = pytest.mark.integration


def continuation(source, prompt, **options):
    """Return the text that plain transformers generates in one process."""

    def job():
        tokenizer = AutoTokenizer.from_pretrained(source)
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        tokens = model.generate(**tokenizer(prompt, return_tensors="pt"), **options)
        return tokenizer.decode(tokens[0])

    return run(job, 1)[0]


@pytest.mark.slow
def test_demo(tmp_path):
    """With a tiny model that reads letter by letter, which is quick and does not amplify rounding errors."""
    letters = Tokenizer(BPE({letter: index for index, letter in enumerate(" A" + string.ascii_lowercase)}, []))
    letters.decoder = Fuse()
    names = ["input_ids", "attention_mask"]
    PreTrainedTokenizerFast(tokenizer_object=letters, model_input_names=names).save_pretrained(tmp_path / "base")
    set_seed(0)
    models.llama(vocab_size=letters.get_vocab_size()).save_pretrained(tmp_path / "base")
    options = ["--model", tmp_path / "base", "--output", tmp_path]
    output = call([sys.executable, "examples/demo.py", *options], CUDA_VISIBLE_DEVICES="")

    assert re.findall(r"Training with FSDP2 on (\d) ranks", output) == ["2", "2", "3", "3"]
    assert output.count(f"Loaded {tmp_path}/uninterrupted/checkpoint-6 ") == 2
    assert "Loaded the best model from" in output
    rows = [line.split() for line in re.findall(r"^ +\d+ +\d\.\d+ .*", output, re.MULTILINE)]
    _, _, resumed, resumed_on_three, always_on_three = zip(*rows, strict=True)
    assert resumed == ("-",) * 6 + ("0",) * 6
    assert max(abs(float(drift)) for drift in resumed_on_three[6:] + always_on_three) < 1e-5
    assert "Resumed on 2 ranks: bit for bit" in output
    assert re.search("checkpoint-12 that 3 ranks saved: 'A class definition[ Aa-z]{30}'", output)

    require_exact = runpy.run_path(str(ROOT / "examples/demo.py"))["require_exact"]
    last, earlier = tmp_path / "uninterrupted/checkpoint-12", tmp_path / "uninterrupted/checkpoint-6"
    with pytest.raises(SystemExit, match="its losses differ"):
        require_exact({12: 1.0}, {12: 1.0000001}, last, last)
    shutil.copy(earlier / "optimizer/rank-00001.safetensors", tmp_path / "resumed/checkpoint-12/optimizer")
    with pytest.raises(SystemExit, match=r"optimizer/rank-00001\.safetensors differs"):
        require_exact({}, {}, last, tmp_path / "resumed/checkpoint-12")


@pytest.mark.slow
def test_hybrid_shard_with_a_folder_for_each_node(tmp_path):
    def on_two_nodes(*options):
        launch = [*ACCELERATE, "--config_file", "examples/private_disks.yaml", "--main_process_port", free_port()]
        commands = [[*launch, "--machine_rank", n, "examples/private_disks.py", tmp_path, *options] for n in range(2)]
        output = call(*commands, CUDA_VISIBLE_DEVICES="")
        assert "strategy: HYBRID_SHARD" in output
        return re.findall("epoch 2: loss .*", output)[0]

    whole = on_two_nodes()
    shutil.rmtree(tmp_path / "node-0")
    assert on_two_nodes("--resume") == whole


@pytest.mark.slow
def test_load_into_shards(tmp_path):
    (tmp_path / "script.py").write_text(
        "import runpy\n"
        "model = runpy.run_path('examples/load_into_shards.py')['model']\n"
        "assert all(2 * param.to_local().numel() == param.numel() for param in model.parameters())\n"
    )
    output = call([*torchrun(2), tmp_path / "script.py"], CUDA_VISIBLE_DEVICES="")
    assert continuation("EleutherAI/pythia-14m", "The capital of France is", max_new_tokens=8) in output


@pytest.fixture
def base(tmp_path):
    models.llama(max_position_embeddings=32).save_pretrained(tmp_path / "base")
    models.tokenizer(eos_token="t1").save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.mark.slow
def test_an_unedited_script_moves_from_fsdp_to_zero_under_two_launchers(tmp_path, base):
    (tmp_path / "text").write_text(" ".join(f"t{index % 37}" for index in range(600)))
    script = [
        "trainer_fsdp_fix",
        "run",
        "examples/run_clm.py",
        "--model_name_or_path",
        base,
        "--use_cpu",
        "--fsdp_safe",
    ]
    script += [
        "--train_file",
        tmp_path / "text",
        "--block_size",
        8,
        "--output_dir",
        tmp_path / "out",
        "--log_level",
        "info",
    ]
    nodes = ["--config_file", bundled_config("fsdp_multi_node"), "--num_processes", 2, "--main_process_ip", "127.0.0.1"]
    nodes += ["--main_process_port", free_port()]
    output = call(*([*ACCELERATE, *nodes, "--machine_rank", n, "-m", *script, "--max_steps", 2] for n in range(2)))
    assert "Training with FSDP2 on 2 ranks" in output
    launcher = [Path(sys.executable).with_name("deepspeed"), "--num_gpus", 2, "--master_port", free_port(), "--module"]
    output = call([*launcher, *script, "--max_steps", 4, "--deepspeed", "configs/zero2.json"])
    assert "Training with ZeRO-2 on 2 ranks" in output
    assert f"Loaded {tmp_path}/out/checkpoint-2" in output


def test_a_flag_that_has_no_effect_is_reported(tmp_path):
    (tmp_path / "plain.py").write_text("import sys; print(sys.argv[1:], 'torch' in sys.modules)")
    output = call(
        [sys.executable, "-m", "trainer_fsdp_fix", "run", "-m", "plain", "-h1", "--fsdp_safe"],
        cwd=tmp_path,
        PYTHONPATH=str(ROOT),
    )
    assert "['-h1'] False" in output
    assert "--fsdp_safe had no effect" in output


@pytest.mark.slow
def test_lm_evaluation_harness(tmp_path, base):
    words = [[f"t{token}" for token in row["input_ids"]] for row in models.rows(7)]
    docs = [{"text": " ".join(row[: 2 + n % 5]), "choices": row[5:], "answer": n % 3} for n, row in enumerate(words)]
    (tmp_path / "docs.json").write_text(json.dumps(docs))
    tasks = {
        "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": "answer"},
        "loglikelihood_rolling": {"doc_to_target": "text"},
        "generate_until": {"doc_to_target": "text", "generation_kwargs": {"until": ["t7"], "max_gen_toks": 5}},
    }
    for kind, task in tasks.items():
        task |= {
            "task": kind,
            "output_type": kind,
            "doc_to_text": "text",
            "test_split": "train",
            "dataset_path": "json",
        }
        (tmp_path / f"{kind}.yaml").write_text(
            json.dumps(task | {"dataset_kwargs": {"data_files": str(tmp_path / "docs.json")}})
        )
    config = Path(bundled_config("fsdp_one_node")).read_text().partition("fsdp_config:")[0].replace("bf16", "'no'")
    legacy = {
        "fsdp_sharding_strategy": 1,
        "fsdp_backward_prefetch_policy": "BACKWARD_PRE",
        "fsdp_auto_wrap_policy": "SIZE_BASED_WRAP",
    }
    (tmp_path / "launch.yml").write_text(f"{config}fsdp_config: {json.dumps(legacy | {'fsdp_min_num_params': 100})}")

    def command(name):
        options = [
            "--model_args",
            f"pretrained={base}",
            "--tasks",
            ",".join(tasks),
            "--include_path",
            tmp_path,
            "--batch_size",
            2,
        ]
        return [
            "-m",
            "lm_eval",
            "--model",
            "hf",
            "--device",
            "cpu",
            *options,
            "--output_path",
            tmp_path / name,
            "--log_samples",
        ]

    def outcome(name):
        results = json.loads(next((tmp_path / name).rglob("results_*.json")).read_text())["results"]
        samples = map(json.loads, next((tmp_path / name).rglob("samples_generate*")).read_text().splitlines())
        scores = {
            (task, key): value
            for task, found in results.items()
            for key, value in found.items()
            if key.endswith(",none") and "stderr" not in key
        }
        return scores, {sample["doc_id"]: sample["filtered_resps"] for sample in samples}

    launch = [
        *ACCELERATE,
        "--config_file",
        tmp_path / "launch.yml",
        "--num_processes",
        2,
        "--main_process_port",
        free_port(),
    ]
    sharded = [*launch, "-m", "trainer_fsdp_fix", "run", *command("sharded"), "--fsdp_safe"]
    output = call(
        sharded, [sys.executable, *command("alone")], CUDA_VISIBLE_DEVICES="", HF_DATASETS_CACHE=str(tmp_path / "cache")
    )
    assert "is sharded over 2 ranks" in output
    (scores, texts), expected = outcome("sharded"), outcome("alone")
    assert len(texts) == 7
    assert texts == expected[1]
    assert scores == pytest.approx(expected[0], rel=1e-5)
