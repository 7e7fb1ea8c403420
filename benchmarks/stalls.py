"""What background saves cost a real training loop, beside one copy of the state and torch's `async_save`."""

import collections
import contextlib
import functools
import shutil
import time
from unittest import mock

import torch.distributed as dist
from transformers import TrainerCallback

from benchmarks.measure import SMOLLM2_135M, context_of, copier, slowest, stall_and_total, synchronise
from benchmarks.speed import dcp_async_saver
from tests.support import models
from tests.support.ranks import rank
from tests.support.training import make_trainer
from trainer_fsdp_fix import bundled_config
from trainer_fsdp_fix.hf.trainer.overrides import Outer

# The same tensors with a thirtieth of the bytes. It shows how much of a stall is due to their number.
NARROW = {"vocab_size": 16384, "hidden_size": 144, "intermediate_size": 64}


def whole_model(**sizes):
    return models.llama(**SMOLLM2_135M | sizes)


def mostly_frozen(**sizes):
    """1% is trained: the attention and one more matrix of the last layer."""
    model = whole_model(**sizes).requires_grad_(False)
    model.model.layers[-1].self_attn.requires_grad_(True)
    model.model.layers[-2].self_attn.q_proj.requires_grad_(True)
    return model


def with_lora(**sizes):
    return models.add_lora(whole_model(**sizes))


class AfterEachStep(TrainerCallback):
    def __init__(self, action):
        self.action = action

    def on_step_end(self, args, state, control, **kwargs):
        self.action(state.global_step, control)


def stalls(root, backend, rounds, build=whole_model, with_peer=False):
    """The seconds of each round, on the slowest rank. A stall includes the wait before the optimizer's next step."""
    seconds, spans, others = collections.defaultdict(list), [], {}

    def between_steps(step, control):
        manager = context_of(trainer).manager
        if step > 2:
            seconds["wait"].append(slowest(manager.snapshots.waited))
            seconds["stall"].append(slowest(spans[-1] + manager.snapshots.waited))
            manager.wait()
            seconds["on disk"].append(slowest(manager.take_timing().seconds))
        if step == 1:
            others["one copy"] = functools.partial(stall_and_total, copier(trainer)[0])
            if with_peer:
                others["dcp.async_save"] = dcp_async_saver(trainer, root / "dcp")
        for name, other in others.items():
            seconds[name].append(other()["stall"])
        if rank() == 0:
            shutil.rmtree(root / "dcp", ignore_errors=True)
        control.should_save = 1 < step < rounds + 3
        stall_and_total(lambda: None)  # The ranks begin together, on a disk that has nothing left to write.

    trainer = _trainer(root, backend, build, rounds + 3, between_steps)
    with _timing_the_end_of_each_step(spans):
        trainer.train()
    return {"first stall": seconds["stall"][:1]} | {name: values[-rounds:] for name, values in seconds.items()}


def whole_cost(root, rounds, steps=3):
    """The seconds a step, in stretches that take turns to save at every step and never, up to the last commit."""
    seconds, began = collections.defaultdict(list), [0.0]

    def between_steps(step, control):
        stretch, position = divmod(step - 1, steps)
        if position == 0:
            context_of(trainer).manager.wait()
            synchronise()
            if stretch:
                seconds["never" if stretch % 2 else "every step"].append(
                    slowest(time.perf_counter() - began[0]) / steps
                )
            dist.barrier()
            began[0] = time.perf_counter()
        control.should_save = stretch % 2 == 1

    trainer = _trainer(root, "fsdp2", whole_model, 2 * rounds * steps + 1, between_steps)
    trainer.train()
    return dict(seconds)


def _trainer(root, backend, build, steps, between_steps):
    options = {"deepspeed": bundled_config(backend)} if backend.startswith("zero") else {}
    options |= {"per_device_train_batch_size": 1, "save_steps": 10**6, "save_total_limit": 1, "logging_strategy": "no"}
    given = {"callbacks": [AfterEachStep(between_steps)]}
    return make_trainer(root / "run", backend, model=build, max_steps=steps, given=given, **options)


@contextlib.contextmanager
def _timing_the_end_of_each_step(spans):
    """A callback's `on_step_begin` would have frozen weights checked at once, so the method itself is timed."""
    end_of_step = Outer._maybe_log_save_evaluate

    def timed(*arguments, **options):
        began = time.perf_counter()
        end_of_step(*arguments, **options)
        spans.append(time.perf_counter() - began)

    with mock.patch.object(Outer, "_maybe_log_save_evaluate", timed):
        yield
