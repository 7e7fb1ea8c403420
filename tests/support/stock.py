"""Checkpoints that the real stock Trainer writes."""

import os

from transformers import Trainer

from tests.support.backends import BACKENDS, live_backend
from tests.support.device import allow_sharding
from tests.support.training import make_trainer

SHARDED = {"state_dict_type": "SHARDED_STATE_DICT"}


def train_stock(folder, backend, *, resume=None, **options):
    """Runs in a rank."""
    allow_sharding()
    os.environ["FSDP_STATE_DICT_TYPE"] = options.get("fsdp_config", {}).get("state_dict_type", "FULL_STATE_DICT")
    trainer = make_trainer(folder, backend, cls=Trainer, **options)
    trainer.train(resume and str(resume))
    assert live_backend(trainer.model_wrapped) == BACKENDS[backend].live
    return trainer
