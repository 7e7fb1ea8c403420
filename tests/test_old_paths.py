"""The module paths of earlier releases."""

import importlib
import io
import operator
import pickle
import subprocess
import sys

import pytest

import trainer_fsdp_fix
from tests.support.ranks import run
from tests.support.training import assert_opens, make_trainer, result_of
from trainer_fsdp_fix import FSDPSafeCallback, FSDPSafeTrainer, old_paths

PUBLIC = [
    (module, name) for module, homes in old_paths.MOVED.items() for name in homes if name in trainer_fsdp_fix.__all__
]


@pytest.mark.parametrize(("module", "name"), [*PUBLIC, ("hf.inference", "sharded_inference")])
def test_a_public_name_is_still_in_its_old_module(module, name):
    public = getattr(trainer_fsdp_fix, name)
    assert getattr(importlib.import_module(f"trainer_fsdp_fix.{module}"), name) is public
    assert operator.attrgetter(f"{module}.{name}")(trainer_fsdp_fix) is public


def test_a_pickle_finds_an_old_module_in_a_process_that_has_not_imported_the_package():
    script = "import pickle; print(pickle.loads(b'ctrainer_fsdp_fix.bundled\\nbundled_config\\n.').__module__)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "trainer_fsdp_fix.config\n"


class AsReleased(pickle.Pickler):
    """Pickles a trainer's state as release 0.1.0 did, which kept what it added to a trainer as `_run`."""

    def reducer_override(self, value):
        if isinstance(value, FSDPSafeTrainer):
            make, arguments, state = value.__reduce__()
            state = dict(state)
            return make, arguments, {"_run": state.pop("_fsdp_safe"), **state}
        if isinstance(value, FSDPSafeCallback):
            return object.__new__, (FSDPSafeCallback,), {"_run": value._adapter, "_first_step": 0}
        return NotImplemented


@pytest.mark.training
def test_a_trainer_that_an_earlier_release_pickled_trains_and_saves(tmp_path):
    renames = {
        b"hf.trainer.overrides\n_blank": b"hf.layers\n_blank",
        b"hf.trainer.adapter\nattach_adapter": b"hf.run\nRun",
        b"hf.trainer.callback\nFSDPSafeCallback": b"hf.callback\nFSDPSafeCallback",
        b"hf.trainer.signals\nSaveOnSignalCallback": b"hf.signals\nSaveOnSignalCallback",
    }

    def job():
        buffer = io.BytesIO()
        AsReleased(buffer, protocol=2).dump(make_trainer(tmp_path, "single", safe={"enable_jit_checkpoint": True}))
        data = buffer.getvalue()
        for new, old in renames.items():
            assert new in data
            data = data.replace(new, old)
        trainer = pickle.loads(data)
        trainer.train()
        return result_of(trainer, "single").logits

    (logits,) = run(job, 1)
    assert (tmp_path / "checkpoint-6/fsdp_safe.json").exists()
    assert_opens(tmp_path / "checkpoint-6", logits)
