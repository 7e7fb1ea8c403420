"""The functions that take no `FSDPSafeConfig` wait as long as the flag or the variable says."""

import os
import sys
import time

import pytest

from tests.support import models
from tests.support.ranks import rank, run
from tests.support.sharding import sharded
from trainer_fsdp_fix import CheckpointError, FSDPSafeConfig, flags, install, load_pretrained, sharded_inference


def load(model, folder, **options):
    load_pretrained(model, folder, **options)


def infer(model, folder, **options):
    with sharded_inference(model, **options):
        pass


@pytest.mark.parametrize("call", [load, infer])
@pytest.mark.parametrize(("variable", "options"), [("0.5", {}), ("600", {"timeout": 0.5})])
def test_a_rank_that_never_comes_costs_the_configured_wait(tmp_path, call, variable, options):
    def job():
        os.environ["FSDP_SAFE_TIMEOUT"] = variable
        model = sharded(models.llama, "fsdp2")
        if rank() == 0:
            with pytest.raises(CheckpointError, match=r"did not come within 0\.5 s"):
                call(model, tmp_path, **options)
            (tmp_path / "done").touch()
        while not (tmp_path / "done").exists():
            time.sleep(0.05)

    run(job, timeout=30)


def test_the_flag_wins_over_the_variable_and_that_over_the_given_config():
    def job():
        given = FSDPSafeConfig(timeout=1, copies=3)
        seen = [flags.configured(), flags.configured(given)]
        os.environ["FSDP_SAFE_TIMEOUT"] = "2"
        seen.append(flags.configured(given))
        sys.argv[1:] = ["--fsdp_safe_timeout", "4"]
        install()
        return [(config.timeout, config.copies) for config in (*seen, flags.configured(given))]

    assert run(job, 1) == [[(1800, "auto"), (1, 3), (2, 3), (4, 3)]]
