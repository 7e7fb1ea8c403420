"""`inspect`, `verify` and `export`."""

import errno
import json
import os
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

from tests.support import models
from tests.support.commands import cli
from tests.support.faults import fail_to_open, flip_a_byte
from tests.support.ranks import failure, run
from tests.support.stock import SHARDED, train_stock
from tests.support.training import At, best_at, names_in, reference, train, trained

pytestmark = pytest.mark.training

WRITERS = {
    "ours": lambda folder: trained(folder, "zero3", model=models.neox),
    "full": lambda folder: stock(folder, "fsdp1"),
    "sharded": lambda folder: stock(folder, "fsdp2", fsdp_config=SHARDED),
    "zero": lambda folder: stock(folder, "zero3"),
}


def stock(folder, backend, **options):
    run(lambda: train_stock(folder, backend, **{"model": models.neox} | options) and None)


@pytest.fixture(scope="module")
def saved_run(tmp_path_factory):
    """A run of each kind, made on first use, with the base model and the logits at steps 3 and 6."""
    root = tmp_path_factory.mktemp("saved_run")
    trained(root / "alone", "single", model=models.neox, given={"processing_class": models.tokenizer()})
    os.rename(root / "alone/checkpoint-3", root / "base")

    def get(kind):
        if not (root / kind).exists():
            WRITERS[kind](root / kind)
        return root / kind

    return get


def logits_in(folder):
    return models.logits_of(AutoModelForCausalLM.from_pretrained(folder))


def assert_is_step_3(folder, saved_run, tolerance=1e-5):
    torch.testing.assert_close(logits_in(folder), logits_in(saved_run("base")), atol=tolerance, rtol=0)


@pytest.mark.core
@pytest.mark.parametrize(
    ("kind", "backend"), [("ours", "ZeRO-3"), ("full", "FSDP full"), ("sharded", "FSDP sharded"), ("zero", "ZeRO-3")]
)
def test_each_kind(tmp_path, saved_run, kind, backend):
    rows = json.loads(cli("inspect", saved_run(kind), "--json"))
    assert [(row["step"], row["backend"], row["ranks"], row["state"]) for row in rows] == [
        (3, backend, 2, "whole"),
        (6, backend, 2, "whole"),
    ]
    assert cli("verify", saved_run(kind)).count(": good") == 2
    cli("export", saved_run(kind) / "checkpoint-3", tmp_path / "model", "--base", saved_run("base"))
    assert_is_step_3(tmp_path / "model", saved_run)
    assert (
        load_file(tmp_path / "model/model.safetensors").keys()
        == load_file(saved_run("base") / "model.safetensors").keys()
    )
    assert AutoTokenizer.from_pretrained(tmp_path / "model").convert_tokens_to_ids("t5") == 5

    cli("export", saved_run(kind) / "checkpoint-3", tmp_path / "back", "--base", saved_run("base"), "--resumable")
    options = {"model": models.neox, "per_device_train_batch_size": 6, "gradient_accumulation_steps": 2}
    logits = run(
        lambda: models.logits_of(train_stock(tmp_path, "single", resume=tmp_path / "back", **options).model), 1
    )
    torch.testing.assert_close(logits[0], logits_in(saved_run("alone") / "checkpoint-6"), atol=1e-5, rtol=0)


def test_dtype_shards_and_the_last_of_an_output_folder(tmp_path, saved_run):
    out = tmp_path / "modèle ü"
    report = json.loads(
        cli("export", f"{saved_run('ours')}/", out, "--dtype", "BF16", "--max-shard-size", "3kB", "--json")
    )
    assert report["checkpoint"] == "checkpoint-6"
    assert len(list(out.glob("model-*.safetensors"))) > 2
    assert AutoModelForCausalLM.from_pretrained(out, dtype="auto").dtype == torch.bfloat16
    torch.testing.assert_close(logits_in(out), logits_in(saved_run("ours") / "checkpoint-6"), atol=0.02, rtol=0)


def test_experts_are_split_again(tmp_path):
    stock(tmp_path, "zero2", model=models.mixtral, max_steps=1)
    cli("export", tmp_path, tmp_path / "model")
    torch.testing.assert_close(
        *(load_file(tmp_path / name / "model.safetensors") for name in ("model", "checkpoint-1"))
    )


def test_adapters_and_plain_modules(tmp_path):
    expected = reference(tmp_path / "lora", "fsdp2", model=models.lora)[0].logits
    cli("export", tmp_path / "lora", tmp_path / "adapter")
    set_seed(0)
    torch.testing.assert_close(
        models.logits_of(peft.PeftModel.from_pretrained(models.llama(), tmp_path / "adapter")), expected
    )
    expected = trained(tmp_path / "plain", "single", model=models.Plain)[0].logits
    assert "There is no config" in cli("export", tmp_path / "plain", tmp_path / "module")
    (module := models.Plain()).load_state_dict(load_file(tmp_path / "module/model.safetensors"))
    assert torch.equal(models.logits_of(module), expected)


def test_a_flat_slice_is_recognised_and_rescued_if_whole_weights_are_there(tmp_path, saved_run):
    broken = shutil.copytree(saved_run("full") / "checkpoint-3", tmp_path / "checkpoint-3")
    tensors = load_file(broken / "model.safetensors")
    tensors["gpt_neox.embed_in.weight"] = tensors["gpt_neox.embed_in.weight"].flatten()[:148].clone()
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, tmp_path / "new")
    os.replace(tmp_path / "new", broken / "model.safetensors")
    output = cli("inspect", broken, status=1)
    assert "flat slice of one rank where whole weights belong: gpt_neox.embed_in.weight has shape [148]" in output
    assert "The weights are whole in pytorch_model_fsdp.bin" in output
    cli("export", broken, tmp_path / "rescued")
    assert_is_step_3(tmp_path / "rescued", saved_run)
    (broken / "pytorch_model_fsdp.bin").unlink()
    assert "nothing can be rescued" in cli("export", broken, tmp_path / "none", status=1)
    assert names_in(tmp_path) == ["checkpoint-3", "rescued"]


def test_missing_metadata_and_empty_files(tmp_path, saved_run):
    main = shutil.copytree(saved_run("sharded") / "checkpoint-3", tmp_path / "node-0")
    for path in list(main.rglob("__1_0.distcp")):
        os.renames(path, other := tmp_path / "node-1" / path.relative_to(main))
        other.with_name("__2_0.distcp").touch()
    assert ".metadata is missing, and 1 of its files are empty" in cli("inspect", tmp_path / "node-1", status=1)
    assert "__1_0.distcp is missing" in cli("verify", main, status=1)
    cli("export", tmp_path / "node-1", main, tmp_path / "model", "--base", saved_run("base"))
    assert_is_step_3(tmp_path / "model", saved_run)


def test_ours_collected_from_nodes(disks, tmp_path):
    options = {"safe": {"copies": 1}, **best_at(2)}
    run(lambda: train(disks.here(), "fsdp2", **options) and None, **disks.on(0, 1))
    assert "optimizer/rank-00001.safetensors is missing (written on" in cli("inspect", disks[0], status=1)
    rows = json.loads(cli("inspect", disks[0], disks[1], "--json"))
    assert [(row["best"], row["state"]) for row in rows] == [(step == 2, "whole") for step in (1, 2, 3, 4)]
    cli("export", disks[1] / "checkpoint-2", disks[0] / "checkpoint-2", tmp_path / "back", "--resumable")
    assert "optimizer.pt" in names_in(tmp_path / "back")


def test_half_written_saves(tmp_path, saved_run):
    shutil.copytree(
        saved_run("full") / "checkpoint-3",
        tmp_path / "checkpoint-3",
        ignore=shutil.ignore_patterns("trainer_state.json"),
    )
    (tmp_path / f".fsdp_safe-staging-{'0' * 16}/checkpoint-4").mkdir(parents=True)
    assert [row["state"] for row in json.loads(cli("inspect", tmp_path, "--json", status=1))] == ["half-written"] * 2


def test_verify_names_bad_files_and_tensors(tmp_path, saved_run):
    def poison(trainer):
        trainer.add_callback(At(3, lambda _: trainer.model.model.norm.weight.data[:2].fill_(torch.nan)))

    trained(tmp_path, "single", before=poison, stop=3)
    flip_a_byte(tmp_path / "checkpoint-3/optimizer/rank-00000.safetensors")
    output = cli("verify", tmp_path, status=1)
    assert "model.norm.weight has 2 values that are not finite" in output
    assert "optimizer/rank-00000.safetensors does not match its checksum" in output
    external = shutil.copytree(saved_run("full") / "checkpoint-3", tmp_path / "external")
    data = bytearray((external / "optimizer.bin").read_bytes())
    data[
        data.index(
            torch.load(external / "optimizer.bin")["state"]["gpt_neox.embed_in.weight"]["exp_avg"].numpy().tobytes()
        )
    ] ^= 1
    (external / "optimizer.bin").write_bytes(data)
    assert "optimizer.bin does not match its checksum" in cli("verify", external, status=1)


def test_edits_can_be_accepted_but_not_to_tensors(tmp_path, saved_run):
    folder = shutil.copytree(saved_run("ours") / "checkpoint-3", tmp_path / "checkpoint-3")
    (folder / "config.json").write_text((folder / "config.json").read_text() + "\n")
    (folder / "training_args.bin").unlink()
    assert "verify --accept-edits" in failure(lambda: train(tmp_path, "single", model=models.neox, resume=True), 1)
    assert cli("verify", folder, "--accept-edits").count("Accepted") == 2
    assert trained(tmp_path, "single", model=models.neox, resume=True)[0].first_step == 3
    flip_a_byte(folder / "model.safetensors")
    assert "model.safetensors does not match" in cli("verify", folder, "--accept-edits", status=1)


def test_export_of_damaged_folders(tmp_path, saved_run):
    ours, theirs = (shutil.copytree(saved_run(kind), tmp_path / kind) for kind in ("ours", "full"))
    (ours / "checkpoint-6/scheduler.pt").unlink()
    assert json.loads(cli("export", ours, tmp_path / "back", "--resumable", "--json"))["checkpoint"] == "checkpoint-3"
    (theirs / "checkpoint-6/config.json").write_text("{")
    assert "config.json is not a config" in cli("export", theirs, tmp_path / "model", status=1)


def test_misuse(tmp_path, saved_run):
    checkpoint = saved_run("ours") / "checkpoint-3"
    (tmp_path / "empty").mkdir()
    for words, message in [
        (["inspect", tmp_path / "nowhere"], "there is no folder"),
        (["verify", tmp_path / "empty"], "holds no checkpoint"),
        (["export", checkpoint, checkpoint], "exists already"),
        (["export", checkpoint, checkpoint / "inner"], "lies inside the checkpoint"),
        (["export", checkpoint, tmp_path / "out", "--dtype", "int4"], "must be bf16"),
        (["export", checkpoint, tmp_path / "out", "--max-shard-size", "big"], "such as 500MB"),
        (["export", checkpoint, tmp_path / "out", "--base", tmp_path / "no/such/folder"], "is no folder"),
        (["run", tmp_path / "train.py"], "there is no script"),
    ]:
        assert message in cli(*words, status=2)
    assert names_in(tmp_path) == ["empty"]


def test_a_file_that_cannot_be_read_is_not_called_damaged(saved_run):
    def job():
        fail_to_open("checkpoint-3/model.safetensors", errno.EIO)
        return cli("verify", folder, status=1)

    folder = saved_run("ours")
    output = run(job, 1)[0]
    assert "model.safetensors cannot be read (Input/output error)" in output
    assert "checkpoint-3: unreadable" in output
    assert "checkpoint-6: good" in output


@pytest.mark.parametrize("text", ["[]", '{"global_step": "3"}', '{"global_step": 3, "best_model_checkpoint": 5}'])
def test_an_odd_trainer_state_is_named(tmp_path, saved_run, text):
    folder = shutil.copytree(saved_run("full") / "checkpoint-3", tmp_path / "checkpoint-3")
    (folder / "trainer_state.json").write_text(text)
    for words in (["inspect", tmp_path], ["verify", folder], ["export", folder, tmp_path / "back", "--resumable"]):
        assert "trainer_state.json" in cli(*words, status=1)
