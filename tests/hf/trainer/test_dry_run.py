"""What would fail at the first save fails before step 1."""

import pytest
import torch
from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

from tests.support import models
from tests.support.ranks import failure
from tests.support.training import CrashAfter, names_in, train, trained
from trainer_fsdp_fix import FSDPSafeTrainer

pytestmark = pytest.mark.training


def with_bad_generation_config():
    model = models.llama()
    model.generation_config.temperature = 0.6  # Without do_sample.
    return model


def with_own_save_pretrained():
    model = with_bad_generation_config()
    model.__class__ = type("Own", (type(model),), {"save_pretrained": lambda *_, **__: None})
    return model


def with_bad_extra_state():
    model = models.llama()
    model.model.norm.__class__ = type("Norm", (type(model.model.norm),), {"get_extra_state": lambda _: lambda: 0})
    return model


class HoldsATensor(TrainerCallback, ExportableState):
    def state(self):
        return {"args": {}, "attributes": {"best": torch.zeros(())}}


def unpicklable_arguments(trainer):
    trainer.args.reward = lambda: 0


def unsavable_tokenizer(trainer):
    trainer.processing_class = models.tokenizer()
    trainer.processing_class.init_kwargs["dtype"] = object()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        pytest.param({"model": with_bad_generation_config}, "temperature", marks=pytest.mark.core),
        ({"model": with_own_save_pretrained}, "temperature"),
        ({"model": with_bad_extra_state}, "a module's extra state cannot be pickled"),
        ({"before": lambda trainer: trainer.add_callback(HoldsATensor())}, "cannot be written as JSON"),
        ({"before": unpicklable_arguments}, "pickle"),
        ({"before": unsavable_tokenizer}, "not JSON serializable"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused_before_step_1(tmp_path, options, cause):
    error = failure(lambda: train(tmp_path, "fsdp2", given={"callbacks": [CrashAfter(0)]}, **options))
    assert error.startswith("UnsupportedSetupError")
    assert cause in error
    assert names_in(tmp_path) == []


class Corrects(FSDPSafeTrainer):
    def _save_checkpoint(self, model, trial):
        self.model.generation_config.do_sample = True
        super()._save_checkpoint(model, trial)


@pytest.mark.parametrize("options", [{"cls": Corrects}, {"save_strategy": "no"}], ids=["corrects", "never saves"])
def test_only_a_warning_if_the_script_may_get_away_with_it(tmp_path, options):
    result = trained(tmp_path, "single", model=with_bad_generation_config, **options)[0]
    assert max(result.losses) == 6
    assert sum("Saving this model will fail" in text for text in result.warnings) == 1


def test_a_callback_may_correct_it_when_training_begins(tmp_path):
    class CorrectsAtTheStart(TrainerCallback):
        def on_train_begin(self, args, state, control, model, **kwargs):
            model.generation_config.do_sample = True

    trained(tmp_path, "single", model=with_bad_generation_config, given={"callbacks": [CorrectsAtTheStart()]})
    assert names_in(tmp_path) == ["checkpoint-3", "checkpoint-6"]
