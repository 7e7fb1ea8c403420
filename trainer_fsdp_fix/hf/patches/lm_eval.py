"""Patches to `HFLM`, the `hf` model of lm-evaluation-harness, which has no option for a sharded model."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from trainer_fsdp_fix.hf.patches.declaration import Lifetime, Patch, check_all, declared_in

INIT = Patch(
    "lm_eval.models.huggingface:HFLM.__init__",
    reason="Afterwards, sets `_rank` and `_world_size` from the accelerator, so that the ranks split the documents.",
    lifetime=Lifetime.PROCESS,
)
CREATE_MODEL = Patch(
    "lm_eval.models.huggingface:HFLM._create_model",
    reason="Builds the model without weights, shards it with FSDP2, loads the shards and sets `_model`.",
    lifetime=Lifetime.PROCESS,
)
LOGLIKELIHOOD = Patch(
    "lm_eval.models.huggingface:HFLM.loglikelihood",
    reason="Runs inside `sharded_inference`, so that the ranks may have unequal work.",
    lifetime=Lifetime.PROCESS,
)
LOGLIKELIHOOD_ROLLING = Patch(
    "lm_eval.models.huggingface:HFLM.loglikelihood_rolling", reason=LOGLIKELIHOOD.reason, lifetime=Lifetime.PROCESS
)
GENERATE_UNTIL = Patch(
    "lm_eval.models.huggingface:HFLM.generate_until", reason=LOGLIKELIHOOD.reason, lifetime=Lifetime.PROCESS
)
RANK = Patch(
    "lm_eval.models.huggingface:HFLM._rank",
    reason="The accelerator's process index.",
    per_instance=True,
    lifetime=Lifetime.OBJECT,
)
WORLD_SIZE = Patch(
    "lm_eval.models.huggingface:HFLM._world_size",
    reason="The accelerator's number of processes, but 1 inside those three methods. The harness then leaves out the "
    "collectives with which it evens out the ranks' work.",
    per_instance=True,
    lifetime=Lifetime.OBJECT,
)

_AroundRequests = Callable[[Any], contextlib.AbstractContextManager[object]]


def patch_harness(create_model: Callable[..., object], around_requests: _AroundRequests) -> None:
    """Make `HFLM` use a sharded model.

    Args:
        create_model: Takes the arguments of `HFLM._create_model`, the instance first, and returns the model.
        around_requests: Takes that model, and returns the context in which a batch of requests is answered.
    """
    check_all(declared_in(__name__))
    upstream_init = INIT.get()

    @functools.wraps(upstream_init)
    def init(harness: Any, *args: Any, **kwargs: Any) -> None:
        upstream_init(harness, *args, **kwargs)
        RANK.set(harness.accelerator.process_index, on=harness)
        WORLD_SIZE.set(harness.accelerator.num_processes, on=harness)

    def store_model(harness: Any, *args: Any, **kwargs: Any) -> None:
        harness._model = create_model(harness, *args, **kwargs)

    INIT.set(init)
    CREATE_MODEL.set(store_model)
    for patch in (LOGLIKELIHOOD, LOGLIKELIHOOD_ROLLING, GENERATE_UNTIL):
        patch.set(_with_uneven_work(patch.get(), around_requests))


def _with_uneven_work(method: Callable[..., Any], around_requests: _AroundRequests) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(harness: Any, *args: Any, **kwargs: Any) -> Any:
        with around_requests(harness.model), WORLD_SIZE.replaced(1, on=harness):
            return method(harness, *args, **kwargs)

    return call
