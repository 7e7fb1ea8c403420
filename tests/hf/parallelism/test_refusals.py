"""What cannot be saved under model parallelism is refused before step 1, and what can is not."""

import os

import pytest
import torch
from accelerate import ParallelismConfig
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

from tests.support import models, parallel
from tests.support.backends import shape_of
from tests.support.device import allow_sharding
from tests.support.parallel import on_load, slow
from tests.support.ranks import failure, run
from tests.support.training import CrashAfter, assert_opens, check_exact_resume, make_trainer, names_in, train
from trainer_fsdp_fix import FSDPSafeTrainer, sharded_inference
from trainer_fsdp_fix.backends import autotp, dtensor
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.tile import WHOLE, Tile

pytestmark = parallel.MARKS


def mirrored(tile):
    """The tile of the other rank, if there are two."""
    if tile == WHOLE or tile.row_length % 2:
        return tile
    ends = [Region(tile.row_length - stop, tile.row_length - start) for start, stop in tile.columns]
    return Tile.of(tile.row_length, sorted(ends))


@pytest.mark.parametrize("backend", ["tp", "zero2-tp", slow("fsdp-tp"), slow("zero3-tp")])
def test_the_layout_check_finds_swapped_tiles_in_a_model_of_zeros(tmp_path, monkeypatch, backend):
    place_in, place_of = dtensor._place_in, autotp.place_of
    monkeypatch.setattr(dtensor, "_place_in", lambda *args: (mirrored(place_in(*args)[0]), place_in(*args)[1]))
    monkeypatch.setattr(
        autotp, "place_of", lambda *args: (place := place_of(*args)) and place._replace(tile=mirrored(place.tile))
    )

    def zeros():
        model = on_load(backend)()
        for param in model.parameters():
            param.detach().zero_()
        return model

    error = failure(
        lambda: train(tmp_path, backend, model=zeros, given={"callbacks": [CrashAfter(0)]}), **shape_of(backend)
    )
    assert error.startswith("UnsupportedSetupError")
    assert "model.layers.0.self_attn.o_proj.weight" in error
    assert "check_layout=False" in error
    assert names_in(tmp_path) == []


def test_pipeline_parallelism(tmp_path):
    def build():
        return parallel.load_sharded(parallel.pretrained(parallel.moe), pp_size=2)

    error = failure(lambda: make_trainer(tmp_path, "tp", model=build))
    assert error.startswith("UnsupportedSetupError: pipeline parallelism")


def test_tensor_parallelism_in_plain_tensors(tmp_path):
    """Older transformers gives a model a `tp_size`, and no `DistributedConfig`."""

    def build():
        model = models.llama()
        model._tp_size = 2
        return model

    error = failure(lambda: make_trainer(tmp_path, "tp", model=build))
    assert error.startswith("UnsupportedSetupError: tensor parallelism in transformers")
    assert failure(lambda: (os.chdir(tmp_path), FSDPSafeTrainer(build())), 1) == error  # With the default arguments.


def test_the_fallback_takes_over_no_sharded_model(tmp_path):
    def job(**options):
        make_trainer(tmp_path, "tp", safe={"fallback": "zero2"}, **options)

    assert "the model is sharded already" in failure(lambda: job(model=on_load("tp")))
    assert "DistributedConfig" in failure(lambda: job(model=lambda: None, given={"model_init": on_load("tp")}))


@pytest.mark.slow
def test_batches_that_would_be_dispatched_to_the_wrong_ranks(tmp_path):
    error = failure(lambda: train(tmp_path, "fsdp-tp", model=on_load("fsdp-tp"), data=models.stream), 4)
    assert "'dispatch_batches': False" in error
    config = {"dispatch_batches": False}
    check_exact_resume(tmp_path, "fsdp-tp", model=on_load("fsdp-tp"), data=models.stream, accelerator_config=config)


@pytest.mark.slow
def test_a_stream_is_dispatched_under_tensor_parallelism_alone(tmp_path):
    check_exact_resume(tmp_path, "tp", model=on_load("tp"), data=models.stream)


def test_sharded_inference():
    def job():
        with sharded_inference(on_load("tp")()):
            pass

    assert "sharded_inference cannot run a model under TP" in failure(job)


def test_fsdp_may_cut_along_another_dimension(tmp_path):
    def by_columns():
        allow_sharding()
        return fully_shard(models.llama(intermediate_size=20), shard_placement_fn=lambda param: Shard(param.ndim - 1))

    whole = check_exact_resume(tmp_path, "fsdp2", model=by_columns)
    assert_opens(tmp_path / "whole/checkpoint-6", whole[0].logits)


@pytest.mark.slow
def test_a_size_for_tensor_parallelism_that_shards_nothing(tmp_path):
    def job(**options):
        config = ParallelismConfig(dp_shard_size=2, tp_size=2)
        return train(tmp_path, "fsdp2", parallelism_config=config, per_device_train_batch_size=6, **options)

    run(lambda: job(stop=3), 4)
    resumed = run(lambda: job(resume=True), 4)
    assert resumed[0].first_step == 3
    assert torch.equal(resumed[0].logits, resumed[1].logits)
    assert_opens(tmp_path / "checkpoint-6", resumed[0].logits)
