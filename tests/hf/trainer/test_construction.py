"""Making, naming and pickling a trainer."""

import pickle

import pytest

from tests.support.ranks import run
from tests.support.training import make_trainer
from trainer_fsdp_fix import FSDPSafeCallback, FSDPSafeConfig, FSDPSafeMixin, FSDPSafeTrainer


class Named(FSDPSafeTrainer):
    def __init__(self, *args, safe_config, **kwargs):
        super().__init__(*args, safe_config=FSDPSafeConfig(timeout=safe_config.timeout + 1), **kwargs)


def test_construction(tmp_path):
    def job():
        trainer = make_trainer(tmp_path, "single", cls=Named)
        assert isinstance(trainer, Named)
        assert type(trainer).__name__ == "Named"
        assert trainer.safe_config.timeout == 61
        assert sum(isinstance(one, FSDPSafeCallback) for one in trainer.callback_handler.callbacks) == 1
        copy = pickle.loads(pickle.dumps(trainer))
        assert type(copy) is type(trainer)
        return copy.train().global_step

    assert run(job, 1) == [6]


def test_misuse_at_construction():
    with pytest.raises(TypeError, match="must also derive from Trainer"):
        FSDPSafeMixin()
    with pytest.raises(TypeError, match="safe_config must be an FSDPSafeConfig, not dict"):
        FSDPSafeTrainer(safe_config={"timeout": 3})
