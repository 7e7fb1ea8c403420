"""`--fsdp_safe`, in forked processes so that the patches end with them. The launchers are in tests/integration."""

import dataclasses
import inspect
import json
import os
import sys

import pytest
import torch
import trl
from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments

from tests.support import models
from tests.support.ranks import failure, run
from tests.support.training import assert_same, make_trainer, names_in, train
from trainer_fsdp_fix import FSDPSafeArguments, FSDPSafeConfig, flags, install

pytestmark = pytest.mark.training


@dataclasses.dataclass
class OwnArguments(TrainingArguments):
    projector_lr: float = 0.1


class OwnTrainer(Trainer):
    """As in the first report: its own parameter groups, and a look at the folder around the save."""

    def create_optimizer(self, model=None):
        named = [(name, param) for name, param in (model or self.model).named_parameters() if param.requires_grad]
        groups = [
            {"params": [p for name, p in named if ("mlp" in name) == is_mlp], "lr": 0.01 / (1 + is_mlp)}
            for is_mlp in (0, 1)
        ]
        self.optimizer = self.optimizer or torch.optim.AdamW(groups)
        return self.optimizer

    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)


def config_after(tmp_path, parse, argv=(), **variables):
    """The settings of a trainer that a script makes after parsing its arguments, or `None` if it is stock's."""

    def job():
        sys.argv[1:] = argv
        os.environ.update(variables)
        args = parse()
        return getattr(OwnTrainer(models.llama(), args), "safe_config", None)

    return run(job, 1)[0]


def from_the_command_line():
    install()
    (args,) = HfArgumentParser(OwnArguments).parse_args_into_dataclasses()
    return args


@pytest.mark.core
@pytest.mark.parametrize(
    ("flags", "variables", "expected"),
    [
        ([], {}, None),
        (["--fsdp_safe"], {}, {}),
        (["--fsdp-safe", "True", "--fsdp_safe_timeout=7", "--fsdp_safe_copies", "1"], {}, {"timeout": 7, "copies": 1}),
        (["--fsdp_safe_export_dtype", "bf16"], {}, {"export_dtype": "bf16"}),
        ([], {"FSDP_SAFE": "1", "FSDP_SAFE_FALLBACK": "never"}, {"fallback": "never"}),
        (["--fsdp_safe", "false"], {"FSDP_SAFE": "1"}, None),
    ],
)
def test_command_line_and_environment(tmp_path, flags, variables, expected):
    config = config_after(tmp_path, from_the_command_line, [*flags, "--output_dir", str(tmp_path)], **variables)
    assert config == (None if expected is None else FSDPSafeConfig(**expected))


@pytest.mark.core
@pytest.mark.parametrize("kind", ["json", "yaml", "list", "trl"])
def test_argument_files_and_other_parsers(tmp_path, kind):
    path = tmp_path / "args"
    path.write_text(json.dumps({"output_dir": str(tmp_path), "fsdp_safe": True, "fsdp_safe_timeout": 9}))

    def parse():
        install()
        parser = (trl.TrlParser if kind == "trl" else HfArgumentParser)(OwnArguments)
        (args,) = {
            "json": lambda: parser.parse_json_file(path),
            "yaml": lambda: parser.parse_yaml_file(path),
            "list": lambda: parser.parse_args_into_dataclasses(
                ["--output_dir", str(tmp_path), "--fsdp_safe_timeout", "9"]
            ),
            "trl": lambda: parser.parse_args_and_config(["--config", str(path)]),
        }[kind]()
        return args

    assert config_after(tmp_path, parse) == FSDPSafeConfig(timeout=9)


@pytest.mark.parametrize("as_base", [False, True])
def test_explicit_dataclass(tmp_path, as_base):
    def parse():
        both = dataclasses.make_dataclass("Both", [], bases=(FSDPSafeArguments, OwnArguments))
        parsed = HfArgumentParser(both if as_base else (OwnArguments, FSDPSafeArguments)).parse_args_into_dataclasses()
        assert parsed[-1].to_config().copies == 3
        return parsed[0]

    argv = ["--output_dir", str(tmp_path), "--fsdp_safe", "--fsdp_safe_copies", "3"]
    assert config_after(tmp_path, parse, argv) == FSDPSafeConfig(copies=3)
    assert [field.name for field in dataclasses.fields(FSDPSafeArguments)] == list(flags.FLAGS)


def test_help_and_signatures():
    def job():
        sys.argv[1:] = []
        before = inspect.signature(Trainer), inspect.signature(trl.SFTTrainer)
        install()
        assert (inspect.signature(Trainer), inspect.signature(trl.SFTTrainer)) == before
        return HfArgumentParser(OwnArguments).format_help()

    assert "--fsdp_safe_export_dtype" in run(job, 1)[0]


def test_a_misspelt_flag():
    def job():
        sys.argv[1:] = ["--fsdp_safe_timout", "3"]
        install()

    assert "Did you mean fsdp_safe_timeout?" in failure(job, 1)


@pytest.mark.core
@pytest.mark.parametrize(("flags", "live"), [([], "fsdp1"), (["--fsdp_safe_fallback", "zero2"], "zero2")])
def test_four_ranks_ten_samples_and_a_subclass_with_frozen_parts(tmp_path, flags, live):
    def partly_frozen():
        model = models.llama()
        model.model.layers[0].requires_grad_(False)
        return model

    def job(resume):
        sys.argv[1:] = ["--fsdp_safe", *flags]
        install()
        settings = {"cls": OwnTrainer, "model": partly_frozen, "data": lambda: models.rows(10), "live": live}
        return train(
            tmp_path, "fsdp1", resume=resume, per_device_train_batch_size=1, max_steps=4, save_steps=2, **settings
        )

    whole = run(lambda: job(None), 4)
    assert "fsdp_safe.json" in names_in(tmp_path / "checkpoint-2")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4")
    torch.testing.assert_close(models.logits_of(loaded), whole[0].logits)
    assert_same(run(lambda: job(tmp_path / "checkpoint-2"), 4), whole, resumed_at=2)


def test_without_the_flag_checkpoints_are_stocks(tmp_path):
    def job():
        sys.argv[1:] = []
        install()
        make_trainer(tmp_path, "single", cls=OwnTrainer, max_steps=1).train()

    run(job, 1)
    assert "optimizer.pt" in names_in(tmp_path / "checkpoint-1")


def test_a_mixin_with_its_own_new_does_not_hide_the_flag(tmp_path):
    class Counted:
        def __new__(cls, *args, **kwargs):
            return super().__new__(cls)

    class Mine(Trainer, Counted):
        pass

    def job():
        sys.argv[1:] = ["--fsdp_safe"]
        install()
        make_trainer(tmp_path, "single", cls=Mine, max_steps=1).train()

    run(job, 1)
    assert "fsdp_safe.json" in names_in(tmp_path / "checkpoint-1")


def test_a_class_that_skips_the_constructor_is_refused_when_it_is_made():
    class Unconstructed(Trainer):
        def __init__(self):
            self.model = models.llama()

    def job():
        sys.argv[1:] = ["--fsdp_safe"]
        install()
        Unconstructed()

    assert "Unconstructed never calls Trainer's constructor" in failure(job, 1)
