"""The names of files, against those that transformers, PEFT and docs/format.md use."""

from pathlib import Path

import pytest

from trainer_fsdp_fix.formats import filenames

FORMAT_PAGE = Path(__file__).parents[2] / "docs/format.md"


@pytest.mark.parametrize(
    "name",
    [
        filenames.MANIFEST,
        filenames.RNG_STATE,
        filenames.LOOP_STATE,
        filenames.NON_ADAPTER_FILE,
        filenames.weight_shards("model"),
        filenames.frozen_shards("model"),
        filenames.master_shards("model"),
        filenames.module_state("model"),
        filenames.base_fingerprints("model"),
        filenames.optimizer_metadata("optimizer"),
        filenames.optimizer_shards("optimizer"),
        filenames.optimizer_per_rank("optimizer"),
    ],
)
def test_our_names_are_the_documented_ones(name):
    assert name in FORMAT_PAGE.read_text().split()


def test_upstream_names_are_upstreams():
    from transformers import trainer, utils

    assert filenames.TRAINER_STATE == trainer.TRAINER_STATE_NAME
    assert filenames.TRAINING_ARGS == trainer.TRAINING_ARGS_NAME
    assert filenames.SCHEDULER == trainer.SCHEDULER_NAME
    assert filenames.SCALER == trainer.SCALER_NAME
    assert filenames.WHOLE_OPTIMIZER == trainer.OPTIMIZER_NAME
    assert filenames.CONFIG == utils.CONFIG_NAME
    assert filenames.ADAPTER_CONFIG == utils.ADAPTER_CONFIG_NAME
    assert filenames.ADAPTER_FILES == (utils.ADAPTER_SAFE_WEIGHTS_NAME, utils.ADAPTER_WEIGHTS_NAME)
    assert filenames.MODEL_ENTRY_FILES == (
        utils.SAFE_WEIGHTS_NAME,
        utils.SAFE_WEIGHTS_INDEX_NAME,
        utils.WEIGHTS_NAME,
        utils.WEIGHTS_INDEX_NAME,
    )


@pytest.mark.parametrize(("rank", "path"), [(0, "rng/rank-00000.pt"), (123456, "rng/rank-123456.pt")])
def test_a_rank_goes_into_a_name_and_comes_back(rank, path):
    assert filenames.for_rank(filenames.RNG_STATE, rank) == path
    assert filenames.rank_of(path) == rank


def test_other_files_have_no_rank():
    assert filenames.rank_of("model-00001-of-00002.safetensors") is None
