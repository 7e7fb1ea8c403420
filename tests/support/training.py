"""A small training run, and what to compare between two of them."""

import dataclasses
import hashlib
import logging
import os
import pickle
import pickletools
import random
import shutil
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_callback import ExportableState

from tests.support import models, parallel
from tests.support.backends import BACKENDS, arguments_for, live_backend, shape_of
from tests.support.device import DEVICE, ON_GPU
from tests.support.ranks import rank, run
from trainer_fsdp_fix import FSDPSafeConfig, FSDPSafeMixin, FSDPSafeTrainer

GLOBAL_BATCH = 12


class Tally(TrainerCallback, ExportableState):
    """A callback with state."""

    def __init__(self):
        self.steps = 0

    def on_step_end(self, args, state, control, **kwargs):
        self.steps += 1

    def state(self):
        return {"args": {}, "attributes": {"steps": self.steps}}


class At(TrainerCallback):
    """Calls `action(control)` at the end of one step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            self.action(control)


class AssertsBackend(TrainerCallback):
    """Also for the tests that end in an error, or look at files only."""

    def __init__(self, trainer, backend):
        self.trainer, self.backend = trainer, backend

    def on_train_begin(self, args, state, control, **kwargs):
        assert live_backend(self.trainer.model_wrapped) == BACKENDS[self.backend].live


class CrashError(Exception):
    pass


class CrashAfter(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            raise CrashError


@dataclasses.dataclass
class Result:
    logits: torch.Tensor
    losses: dict
    state: dict
    first_step: int
    warnings: list
    best: str | None


def make_trainer(
    folder, backend, *, model=models.llama, data=models.rows, cls=FSDPSafeTrainer, safe=(), given=(), **arguments
):
    """`given` goes to the trainer, `safe` to its config and the rest to `TrainingArguments`."""
    defaults = {
        "use_cpu": not ON_GPU,
        "max_steps": 6,
        "save_steps": 3,
        "logging_steps": 1,
        "learning_rate": 1e-2,
        "warmup_steps": 4,
        "per_device_train_batch_size": GLOBAL_BATCH * BACKENDS[backend].tp_size // int(os.environ.get("WORLD_SIZE", 1)),
        "disable_tqdm": True,
        "report_to": [],
    }
    defaults |= arguments_for(backend, arguments.pop("fsdp_config", ()))
    args = arguments.pop("arguments_class", TrainingArguments)(str(folder), **defaults | arguments)
    set_seed(0)
    given = {"train_dataset": data(), "eval_dataset": models.rows(12, seed=2), **dict(given)}
    given["callbacks"] = [Tally(), *given.get("callbacks", ())]
    if issubclass(cls, FSDPSafeMixin):
        given["safe_config"] = FSDPSafeConfig(**{"timeout": 60, "fallback": "never", **dict(safe)})
    trainer = cls(model=model(), args=args, **given)
    if issubclass(cls, FSDPSafeMixin) and trainer.safe_config.fallback == "never":
        trainer.add_callback(AssertsBackend(trainer, backend))
    return trainer


def train(folder, backend, *, live=None, resume=None, stop=None, before=None, **options):
    """Runs in a rank. With `stop`, the run breaks off after that step."""
    warnings = catch_logs(logging.WARNING)
    trainer = make_trainer(folder, backend, **options)
    steps = []
    trainer.add_callback(
        type(
            "Begin", (TrainerCallback,), {"on_train_begin": lambda _, a, state, c, **k: _begin(state, steps, backend)}
        )()
    )
    if stop:
        trainer.add_callback(CrashAfter(stop))
    if before:
        before(trainer)
    try:
        trainer.train(resume_from_checkpoint=resume)
    except CrashError:
        assert stop
    return result_of(trainer, live or backend, steps[0], warnings)


def result_of(trainer, backend, first_step=0, warnings=()):
    assert live_backend(trainer.model_wrapped) == BACKENDS[backend].live
    wrapper = trainer.optimizer.optimizer
    optimizer = getattr(wrapper, "optimizer", wrapper)
    params = getattr(wrapper, "fp32_partitioned_groups_flat", None)
    params = params or [param for group in optimizer.param_groups for param in group["params"] if param.numel()]
    state = {
        "slots": [{slot: _local(value) for slot, value in optimizer.state.get(param, {}).items()} for param in params],
        "masters": list(map(_local, params)) if BACKENDS[backend].stage else None,
        "loss scaler": {
            k: v for k, v in vars(getattr(wrapper, "loss_scaler", None) or Tally()).items() if type(v) in (int, float)
        },
        "rates": [group["lr"] for group in optimizer.param_groups],
        "scheduler": trainer.lr_scheduler.state_dict(),
        "scaler": trainer.accelerator.scaler and trainer.accelerator.scaler.state_dict(),
        "random": (random.random(), np.random.rand(), torch.rand(()).item(), torch.rand((), device=DEVICE).item()),
        "tally": next(one.steps for one in trainer.callback_handler.callbacks if isinstance(one, Tally)),
        "epoch": trainer.state.epoch,
    }
    losses = {entry["step"]: entry["loss"] for entry in trainer.state.log_history if "loss" in entry}
    logits = models.logits_of(trainer.model_wrapped if BACKENDS[backend].version else trainer.model)
    if BACKENDS[backend].stage and BACKENDS[backend].tp_size > 1:
        logits = parallel.whole_logits(logits)
    return Result(logits, losses, state, first_step, list(warnings), trainer.state.best_model_checkpoint)


def trained(folder, backend, *, ranks=None, **options):
    """Each rank's `Result`."""
    return run(lambda: train(folder, backend, **options), **({"ranks": ranks} if ranks else shape_of(backend)))


def reference(folder, backend, **options):
    """Like `trained` in an empty folder, but each such run is made once for all tests, and then copied.

    `options` must be plain values or module-level functions, and the test must not have patched anything.
    """
    key = pickle.dumps((backend, sorted(({"ranks": shape_of(backend)["ranks"]} | options).items(), key=str)))
    home = Path(os.environ["TEST_REFERENCE_RUNS"], hashlib.sha256(pickletools.optimize(key)).hexdigest())
    with FileLock(f"{home}.lock"):  # The other pytest worker may be making it.
        if not (home / "results").exists():
            shutil.rmtree(home, ignore_errors=True)
            (home / "run").mkdir(parents=True)
            (home / "results").write_bytes(pickle.dumps(trained(home / "run", backend, **options)))
    shutil.copytree(home / "run", folder, dirs_exist_ok=True)
    return pickle.loads((home / "results").read_bytes())


def check_exact_resume(folder, backend, *, step=3, crash=False, **options):
    """A run that breaks off after `step` and is resumed equals one that goes through. Returns the latter."""
    options = {"save_steps": step, **options}
    whole = trained(folder / "whole", backend, **options)
    if crash:
        trained(folder / "parts", backend, stop=step, **options)
    else:  # The same folder as a run that broke off leaves, for one launch less.
        shutil.copytree(folder / f"whole/checkpoint-{step}", folder / f"parts/checkpoint-{step}")
    assert_same(trained(folder / "parts", backend, resume=True, **options), whole, resumed_at=step)
    return whole


def assert_same(resumed, whole, *, resumed_at):
    for actual, expected in zip(resumed, whole, strict=True):
        assert actual.first_step == resumed_at
        assert actual.losses == expected.losses
        assert torch.equal(actual.logits, expected.logits)
        assert _plain(actual.state) == _plain(expected.state)


def assert_close(resumed, whole, *, resumed_at=3, tolerance=1e-5):
    for actual in resumed:
        assert actual.first_step == resumed_at
        torch.testing.assert_close(actual.logits, whole[0].logits, atol=tolerance, rtol=0)


def assert_opens(folder, logits, kind=AutoModelForCausalLM, tolerance=1e-5):
    """Plain transformers loads the folder without a complaint, and computes these logits."""
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    torch.testing.assert_close(models.logits_of(model), logits, atol=tolerance, rtol=0)


def catch_logs(level):
    """A list that receives the messages of transformers and of the package."""
    messages = []
    handler = logging.Handler(level)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("transformers").addHandler(handler)
    logging.getLogger("transformers.trainer_fsdp_fix").setLevel(level)
    return messages


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def _begin(state, steps, backend):
    steps.append(state.global_step)
    if not state.global_step:
        set_seed(100 + rank() // BACKENDS[backend].tp_size)  # So that each batch has a random state of its own.


def _local(value):
    if hasattr(value, "__dict__") and not isinstance(value, torch.Tensor):  # GaLore's projector, for one.
        return {name: _local(item) for name, item in vars(value).items()}
    value = value.to_local() if isinstance(value, DTensor) else value
    value = value.dequantize() if hasattr(value, "__tensor_flatten__") else value  # torchao's low-bit state.
    return value.detach().cpu().clone() if isinstance(value, torch.Tensor) else value


def _plain(value):
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return (value.dtype, value.tolist()) if isinstance(value, torch.Tensor) else value


def best_at(step, *, by_rank=False):
    """Options for a run that evaluates and saves at every step, and whose best step is `step`."""
    scores = []

    def score(_):
        return {"score": abs(scores[0].global_step - step - (rank() if by_rank else 0))}

    class KeepState(TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            scores[:] = [state]

    return {
        "given": {"compute_metrics": score, "callbacks": [KeepState()]},
        "eval_strategy": "steps",
        "eval_steps": 1,
        "save_steps": 1,
        "max_steps": 4,
        "load_best_model_at_end": True,
        "metric_for_best_model": "score",
        "greater_is_better": False,
    }
