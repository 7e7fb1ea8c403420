"""Finds the DeepSpeed engine of a model that was given without it, such as `trainer.model`.

Only the engine leads to the master weights, with which each step overwrites the model's.
"""

import gc

from torch import nn

from trainer_fsdp_fix.backends.modules import is_engine, unwrap
from trainer_fsdp_fix.backends.zero import ZeROBackend
from trainer_fsdp_fix.errors import UnsupportedSetupError


def with_engine(model: nn.Module) -> nn.Module:
    """Return the engine that has master weights for a model, or the model itself if none does."""
    trained = [
        param
        for param in model.parameters()
        if param.requires_grad and (hasattr(param, "_hp_mapping") or hasattr(param, "_z3_optimizer"))
    ]
    if is_engine(model) or not trained:
        return model
    # A model has no reference to its engine. Collecting first makes all ranks find the same ones.
    gc.collect()
    engines = [one for one in gc.get_objects() if issubclass(type(one), nn.Module) and is_engine(one)]
    for engine in engines:
        if unwrap(model) in engine.modules() and ZeROBackend(engine).has_masters_for(trained):
            if unwrap(engine) is not unwrap(model):
                raise UnsupportedSetupError(
                    "this module is part of a model that DeepSpeed trains, whose next step would undo the load. Load "
                    "into the whole model, or load this module before training starts."
                )
            return engine
    return model
