"""Optimizer state of every shape: absent, frozen, regrouped, and not element-wise."""

import functools

import pytest
import torch
from transformers import TrainerCallback

from tests.support import models
from tests.support.ranks import failure, rank
from tests.support.training import At, CrashAfter, assert_close, check_exact_resume, names_in, reference, train, trained
from trainer_fsdp_fix import FSDPSafeTrainer

pytestmark = pytest.mark.training


class FourGroups(FSDPSafeTrainer):
    def create_optimizer(self, model=None):
        named = [(name, param) for name, param in (model or self.model).named_parameters() if param.requires_grad]
        kinds = {"mlp": 1e-2, "self_attn": 3e-3, "no such parameter": 1.0}
        groups = [{"params": [p for name, p in named if kind in name], "lr": rate} for kind, rate in kinds.items()]
        groups.append({"params": [p for name, p in named if not any(kind in name for kind in kinds)], "lr": 1e-3})
        self.optimizer = self.optimizer or torch.optim.AdamW(groups)
        return self.optimizer


def partly_frozen():
    model = models.llama()
    model.model.layers[0].mlp.requires_grad_(False)
    model.model.embed_tokens.requires_grad_(False)
    return model


@pytest.mark.parametrize(("backend", "other"), [("fsdp1", "fsdp2"), ("zero2", "fsdp1"), ("fsdp2", "ddp")])
@pytest.mark.slow_cases("fsdp1-fsdp2", "fsdp2-ddp")
def test_four_groups_one_empty_and_frozen_parts(tmp_path, backend, other):
    options = {"cls": FourGroups, "model": partly_frozen}
    whole = check_exact_resume(tmp_path, backend, **options)
    assert_close(trained(tmp_path / "other", other, ranks=3, resume=tmp_path / "whole/checkpoint-3", **options), whole)


@pytest.mark.parametrize("backend", ["fsdp2", "fsdp1", "ddp"])
@pytest.mark.slow_cases("fsdp1", "ddp")
def test_parameter_without_a_gradient_and_one_smaller_than_the_rank_count(tmp_path, backend):
    check_exact_resume(tmp_path, backend, ranks=3, model=functools.partial(models.Plain, unused=True))


@pytest.mark.parametrize("backend", ["fsdp2", "fsdp1-flat"])
def test_gradients_still_set_at_the_load(tmp_path, backend):
    class LeavesGradients(FSDPSafeTrainer):
        def _load_optimizer_and_scheduler(self, checkpoint):
            if checkpoint:
                self.model_wrapped(input_ids=models.PROBE, labels=models.PROBE).loss.backward()
            super()._load_optimizer_and_scheduler(checkpoint)

    check_exact_resume(tmp_path, backend, cls=LeavesGradients)


@pytest.mark.parametrize(
    ("kind", "settings", "backend"),
    [
        (torch.optim.SGD, {"momentum": 0.9}, "fsdp1"),
        (torch.optim.NAdam, {}, "fsdp2"),
        (torch.optim.Adagrad, {}, "fsdp1"),
    ],
)
@pytest.mark.slow_cases("NAdam-settings1-fsdp2")
def test_other_elementwise_optimizers_are_portable(tmp_path, kind, settings, backend):
    given = {"optimizer_cls_and_kwargs": (kind, {"lr": 1e-2, **settings})}
    whole = check_exact_resume(tmp_path, backend, given=given)
    resumed = trained(tmp_path / "other", "single", resume=tmp_path / "whole/checkpoint-3", given=given)
    assert_close(resumed, whole)


@pytest.mark.parametrize("backend", ["fsdp1-flat", "ddp", "zero3"])
@pytest.mark.slow_cases("zero3")
def test_adafactor_is_exact_on_its_layout_and_refused_on_another(tmp_path, backend):
    check_exact_resume(tmp_path, backend, optim="adafactor")
    error = failure(lambda: train(tmp_path / "whole", "fsdp1", resume=True, optim="adafactor"), 3)
    assert "OptimizerMismatchError" in error
    assert "Adafactor is not element-wise" in error


def test_another_optimizer_is_refused(tmp_path):
    reference(tmp_path, "single", stop=3)
    assert "saved with AdamW, and this run uses SGD" in failure(
        lambda: train(tmp_path, "fsdp2", resume=True, optim="sgd")
    )


def test_a_checkpoint_without_an_optimizer_is_not_resumed_in_silence(tmp_path):
    trained(tmp_path, "fsdp2", stop=3, save_only_model=True)
    assert "optimizer" not in names_in(tmp_path / "checkpoint-3")
    assert "allow_fresh_optimizer=True" in failure(lambda: train(tmp_path, "fsdp2", resume=True))


def test_state_that_one_rank_has_lost_is_a_hole(tmp_path):
    def lose_state(trainer):
        trainer.add_callback(At(3, lambda _: rank() and trainer.optimizer.state.pop(trainer.model.model.norm.weight)))

    error = failure(lambda: train(tmp_path, "fsdp2", before=lose_state))
    assert "CheckpointError: could not write checkpoint-3" in error
    assert "model.norm.weight is exp_avg, exp_avg_sq at step 3 on rank 0 and empty on rank 1" in error
    assert names_in(tmp_path) == []


def test_an_optimizer_that_cannot_be_saved_is_refused_before_step_1(tmp_path):
    class Unpicklable(FSDPSafeTrainer):
        def create_optimizer(self, model=None):
            self.optimizer = torch.optim.AdamW([{"params": self.model.parameters(), "rule": lambda: 0}])
            return self.optimizer

    class NoStep(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            raise AssertionError("a step was taken")

    error = failure(lambda: train(tmp_path, "fsdp2", cls=Unpicklable, given={"callbacks": [NoStep()]}))
    assert error.startswith("UnsupportedSetupError")
    assert "cannot be pickled" in error


class Projector:
    """Stands in for GaLore's: an object of the optimizer's own package, made at the first step."""

    def __init__(self, seed):
        self.direction = torch.rand(3, generator=torch.Generator().manual_seed(seed))


class Peculiar(torch.optim.SGD):
    """Its state is of the `kind` given. Each rank's steps depend on all of that state, and are averaged."""

    def __init__(self, params, lr, kind):
        super().__init__(params, lr)
        self.kind = kind

    @torch.no_grad()
    def step(self, closure=None):
        for group, param in ((one, param) for one in self.param_groups for param in one["params"]):
            state = (
                self.state[param] if self.kind != "in the group" else group.setdefault("kept", {}).setdefault(param, {})
            )
            if not state:
                noise = torch.rand(param.shape if self.kind == "element-wise, by rank" else 3)
                state["own"] = {"object": Projector(param.numel()), "function": lambda: 0}.get(self.kind, noise)
            scale = getattr(state["own"], "direction", state["own"])
            scale = torch.ones(()) if callable(scale) else scale.mul_(0.9).mean()
            torch.distributed.all_reduce(scale)
            param.grad.mul_(scale)
        super().step()


def peculiar(kind):
    return {"optimizer_cls_and_kwargs": (Peculiar, {"lr": 1.0, "kind": kind})}


@pytest.mark.parametrize("kind", ["by rank", "element-wise, by rank", "in the group"])
def test_state_that_differs_between_replicas_returns_to_each_rank(tmp_path, kind):
    check_exact_resume(tmp_path, "ddp", given=peculiar(kind))
    error = failure(lambda: train(tmp_path / "whole", "ddp", resume=True, given=peculiar(kind)), 3)
    assert error.startswith("OptimizerMismatchError")
    assert "differs by rank" in error


def test_objects_of_the_optimizers_own_package_are_saved_once(tmp_path):
    check_exact_resume(tmp_path, "ddp", given=peculiar("object"))
    assert names_in(tmp_path / "whole/checkpoint-3/optimizer") == [
        "rank-00000.own.safetensors",
        "rank-00000.pt",
        "state.pt",
    ]


def test_state_that_cannot_be_pickled_is_refused_as_soon_as_it_exists(tmp_path):
    error = failure(lambda: train(tmp_path, "ddp", given=peculiar("function") | {"callbacks": [CrashAfter(1)]}))
    assert error.startswith("UnsupportedSetupError")
    assert "the state of Peculiar cannot be pickled" in error
