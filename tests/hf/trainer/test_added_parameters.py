"""A callback adds a block to the optimizer in mid-run."""

import pytest
from transformers import TrainerCallback

from tests.support import models
from tests.support.ranks import failure
from tests.support.training import assert_same, check_exact_resume, reference, train, trained

pytestmark = pytest.mark.training


def last_block_frozen():
    model = models.llama()
    model.model.layers[1].requires_grad_(False)
    return model


class Unfreezes(TrainerCallback):
    """Fires in `event`, once in each process, if `is_due(step)`."""

    def __init__(self, event, is_due, *, own_group=True, schedule=None):
        self.is_due, self.own_group, self.schedule, self.done = is_due, own_group, schedule, False
        setattr(self, event, self.unfreeze)

    def unfreeze(self, args, state, control, model, optimizer, lr_scheduler, **kwargs):
        if self.done or not self.is_due(state.global_step):
            return
        self.done, block = True, model.model.layers[1].requires_grad_(True)
        if self.own_group:
            optimizer.add_param_group({"params": block.parameters(), "lr": 1e-3})
            lr_scheduler.base_lrs.append(3e-3)
            lr_scheduler.lr_lambdas.append(self.schedule or lr_scheduler.lr_lambdas[0])
        else:
            optimizer.param_groups[0]["params"].extend(block.parameters())


def options_for(*arguments, **options):
    return {
        "model": last_block_frozen,
        "before": lambda trainer: trainer.add_callback(Unfreezes(*arguments, **options)),
    }


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("fsdp2", options_for("on_step_end", lambda step: step == 2)),
        ("single", options_for("on_step_end", lambda step: step == 2, own_group=False)),
        ("single", options_for("on_step_begin", lambda step: step >= 2, schedule=lambda step: 1 / step)),
        ("single", options_for("on_step_end", lambda step: step >= 2)),
    ],
    ids=["fires only once", "joins a group", "fires again before the step", "fires again after it"],
)
@pytest.mark.slow_cases("fires only once")
def test_the_block_resumes_with_its_state(tmp_path, backend, options):
    whole = check_exact_resume(tmp_path, backend, step=3, max_steps=8, **options)
    again = trained(tmp_path / "again", backend, resume=tmp_path / "parts/checkpoint-6", max_steps=8, **options)
    assert_same(again, whole, resumed_at=6)


def test_a_schedule_that_cannot_be_known_is_refused(tmp_path):
    options = options_for("on_step_end", lambda step: step == 2, schedule=lambda step: 1 / step)
    trained(tmp_path, "single", stop=3, **options)
    assert "add the group again in on_train_begin" in failure(
        lambda: train(tmp_path, "single", resume=True, **options), 1
    )


def test_a_block_that_the_script_no_longer_trains_is_still_refused(tmp_path):
    reference(tmp_path, "single", stop=3)
    assert "which this run does not train" in failure(
        lambda: train(tmp_path, "single", resume=True, model=last_block_frozen), 1
    )
