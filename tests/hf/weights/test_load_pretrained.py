"""`load_pretrained`, against one process with plain transformers."""

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, set_seed

from tests.support import models
from tests.support.ranks import failure, launch, rank, run
from tests.support.sharding import sharded
from tests.support.training import assert_close, check_exact_resume, reference, trained
from trainer_fsdp_fix import load_pretrained, messages

pytestmark = pytest.mark.training


def loaded_logits(build, source, backend="meta", **options):
    model = sharded(build, backend)
    load_pretrained(model, source, **options)
    return models.logits_of(model)


def assert_all_close(results, expected, **tolerance):
    for result in results:
        torch.testing.assert_close(result, expected, **tolerance)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        pytest.param("EleutherAI/pythia-14m", "meta", marks=pytest.mark.core),
        ("EleutherAI/pythia-14m", "zero3"),
        pytest.param("distilbert/distilgpt2", "meta", marks=pytest.mark.core),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "meta"),
    ],
)
@pytest.mark.integration
@pytest.mark.slow_cases("HuggingFaceTB/SmolLM2-135M-Instruct-meta", "distilbert/distilgpt2-meta")
def test_real_models(name, backend):
    expected = run(lambda: models.logits_of(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)), 1)[0]

    def build():
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=torch.float32)

    # ZeRO-3 has a linear layer of its own, which rounds differently, and pythia amplifies that.
    tolerance = {"atol": 5e-3, "rtol": 0} if backend == "zero3" else {}
    assert_all_close(run(lambda: loaded_logits(build, name, backend)), expected, **tolerance)


@pytest.mark.integration
def test_t5():
    name, inputs = "google-t5/t5-small", {"input_ids": models.PROBE, "decoder_input_ids": models.PROBE}

    def job():
        model = sharded(lambda: transformers.T5ForConditionalGeneration(AutoConfig.from_pretrained(name)))
        load_pretrained(model, name)
        return model.eval()(**inputs).logits.detach()

    expected = run(lambda: transformers.T5ForConditionalGeneration.from_pretrained(name)(**inputs).logits.detach(), 1)[
        0
    ]
    assert_all_close(run(job), expected)


@pytest.mark.core
@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["meta", "fsdp2", "fsdp1-flat", "zero3"])
def test_fused_experts_from_an_index_of_files(tmp_path, backend):
    (model := models.mixtral()).save_pretrained(tmp_path, max_shard_size=5000)
    assert_all_close(run(lambda: loaded_logits(models.mixtral, tmp_path, backend)), models.logits_of(model))


@pytest.mark.parametrize("kind", ["safetensors", "bin", "legacy bin"])
def test_a_plain_module_from_a_file_that_one_node_has(disks, kind):
    model = models.Plain()
    state = {name: value.double() if value.is_floating_point() else value for name, value in model.state_dict().items()}
    if kind == "safetensors":
        save_file(state, disks[1] / "weights.safetensors")
    else:
        state["blocks.0.linear.weight"] = state["blocks.0.linear.weight"].T.contiguous().T
        torch.save(state, disks[1] / "weights.bin", _use_new_zipfile_serialization=kind == "bin")
    name = f"weights.{kind.split()[-1]}"
    assert_all_close(
        run(lambda: loaded_logits(models.Plain, disks.here() / name), **disks.on(0, 1)), models.logits_of(model)
    )


def test_from_a_checkpoint_of_ours_with_ties_and_an_optimizer_made_before(tmp_path):
    expected = reference(tmp_path, "fsdp1", stop=3)[0].logits

    def job():
        model = sharded(models.llama)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        load_pretrained(model, tmp_path / "checkpoint-3")
        assert model.lm_head.weight is model.model.embed_tokens.weight
        model(input_ids=models.PROBE, labels=models.PROBE).loss.backward()
        optimizer.step()
        return models.logits_of(model)

    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-3")
    torch.testing.assert_close(models.logits_of(plain), expected)
    plain(input_ids=models.PROBE, labels=models.PROBE).loss.backward()
    torch.optim.SGD(plain.parameters(), lr=1).step()
    assert_all_close(run(job, 3), models.logits_of(plain))


def test_all_mismatches_are_in_one_error(tmp_path):
    models.llama(intermediate_size=5, attention_bias=True, num_hidden_layers=1).save_pretrained(tmp_path)
    error = failure(lambda: loaded_logits(models.llama, tmp_path))
    assert "missing: model.layers.1.self_attn.q_proj.weight" in error
    assert "unexpected: model.layers.0.self_attn." in error
    assert "model.layers.0.mlp.up_proj.weight is [5, 12] in the files and [19, 12] in the model" in error


def test_missing_weights_are_initialised_alike_however_many_ranks_there_are(tmp_path):
    models.llama(num_hidden_layers=1).save_pretrained(tmp_path)

    def job():
        model = sharded(models.llama)
        set_seed(rank())
        found = load_pretrained(model, tmp_path, strict=False)
        new = model.model.layers[1]
        assert 0.01 < new.mlp.up_proj.weight.full_tensor().std() < 0.03
        assert new.input_layernorm.weight.full_tensor().eq(1).all()
        return found, models.logits_of(model).tolist()

    results = run(job) + run(job, 3)
    assert all(result == results[0] for result in results)
    assert len(results[0][0].missing) == 9


def test_a_long_load_shows_one_progress_bar(tmp_path, monkeypatch):
    monkeypatch.setattr(messages, "PROGRESS_DELAY", 0)
    models.llama().save_pretrained(tmp_path / "base")
    assert [
        "Loading base: 100%" in one.log for one in launch(lambda: loaded_logits(models.llama, tmp_path / "base"))
    ] == [True, False]


@pytest.mark.core
@pytest.mark.gpu
def test_trainer_from_a_model_that_no_rank_ever_holds(tmp_path):
    models.llama().save_pretrained(tmp_path / "base")

    def build():
        load_pretrained(model := sharded(models.llama), tmp_path / "base")
        return model

    whole = check_exact_resume(tmp_path, "fsdp2", model=build)
    alone = trained(tmp_path / "alone", "single", model=lambda: AutoModelForCausalLM.from_pretrained(tmp_path / "base"))
    assert_close(whole, alone, resumed_at=0)


def test_an_output_layer_of_its_own_is_not_dropped_for_a_tied_one(tmp_path):
    untied = models.llama(tie_word_embeddings=False)
    untied.save_pretrained(tmp_path / "differs")
    untied.lm_head.weight.data.copy_(untied.model.embed_tokens.weight)
    untied.save_pretrained(tmp_path / "equal")
    assert "values of their own for lm_head.weight" in failure(
        lambda: loaded_logits(models.llama, tmp_path / "differs")
    )
    assert_all_close(run(lambda: loaded_logits(models.llama, tmp_path / "equal")), models.logits_of(untied))
