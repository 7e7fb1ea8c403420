"""The checks of the architecture sweep. Each runs in forked ranks, and plain transformers is the judge."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch
from click.testing import CliRunner
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard
from transformers import Trainer, TrainingArguments

from tests.support.backends import BACKENDS, arguments_for, live_backend
from tests.sweeps.tiny_models import Tiny, brief, logits_in, randomise
from trainer_fsdp_fix import FSDPSafeConfig, FSDPSafeTrainer, enable_cpu_sharding, load_pretrained, sharded_inference
from trainer_fsdp_fix.cli.main import commands


class UpstreamError(Exception):
    """Plain transformers fails at the same thing, without this package."""


class StepError(Exception):
    """One step of a round trip through this package failed."""


def in_one_process(tiny: Tiny, folder: Path) -> None:
    """Take a model through a checkpoint, a resume, `save_model`, `load_pretrained`, `verify` and `export`."""
    expected, checkpoint, plain = tiny.build(), folder / "run/checkpoint-1", folder / "plain"
    upstream = _plain_round_trip(tiny, expected, plain)
    if upstream and not (plain / "model.safetensors").exists():
        raise upstream
    with _step("save a checkpoint"):
        _trainer(tiny, tiny.build(), folder, "single").train()
    with _step("resume"):
        # transformers remembers how it loaded a model, and saves it accordingly. So this one is loaded, if it can be.
        model = tiny.build(seed=1) if upstream else randomise(tiny.kind.from_pretrained(plain), seed=1)
        resumed = _trainer(tiny, model, folder, "single", max_steps=2, save_strategy="no")
        resumed.train(resume_from_checkpoint=str(checkpoint))
        _assert_same(tiny, resumed.model, expected)
    with _step("verify the checkpoint"):
        _command("verify", checkpoint)
    if upstream:
        raise upstream
    with _step("save_model"):
        resumed.save_model(folder / "saved")
        _assert_opens(tiny, folder / "saved", expected)
        _assert_same_layout(folder / "saved", plain)
    with _step("from_pretrained of the checkpoint"):
        _assert_opens(tiny, checkpoint, expected)
    with _step("verify what save_pretrained wrote"):
        _command("verify", plain)
    for source in (checkpoint, plain):
        with _step(f"load_pretrained of {source.name}"):
            load_pretrained(model := tiny.blank(), source)
            _assert_same(tiny, model, expected)
        with _step(f"export {source.name}"):
            _command("export", source, out := folder / f"export-{source.name}")
            _assert_opens(tiny, out, expected)
            _assert_same_layout(out, plain)


def block_by_block(tiny: Tiny) -> None:
    """Run a model in `sharded_inference`, where only the block in use has its weights. One FSDP2 rank shows that."""
    enable_cpu_sharding()
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    model = tiny.build()
    expected = tiny.output_of(model)
    fully_shard(model, ignored_params={param for param in model.parameters() if param.dim() == 0})
    assert live_backend(model) == "FSDP2"
    with _step("sharded_inference"), sharded_inference(model):
        torch.testing.assert_close(tiny.output_of(model), expected)


def on_ranks(tiny: Tiny, folder: Path, backend: str) -> None:
    """Load a model into shards, run it there, and save it. `in_one_process` must have run in the same folder."""
    expected = tiny.build()
    with _step("load_pretrained"):
        trainer = _trainer(tiny, tiny.build(seed=1), folder / backend, backend, save_strategy="no")
        trainer.train()
        assert live_backend(trainer.model_wrapped) == BACKENDS[backend].live
        load_pretrained(trainer.model_wrapped, folder / "plain")
    with _step("sharded_inference"), sharded_inference(trainer.model_wrapped) as unwrapped:
        torch.testing.assert_close(tiny.output_of(unwrapped), tiny.output_of(expected), atol=1e-4, rtol=1e-4)
    with _step("save"):
        trainer._save_checkpoint(trainer.model_wrapped, None)
        trainer.save_model(folder / backend / "saved")


def judge_ranks(tiny: Tiny, folder: Path, backend: str) -> None:
    """Open what `on_ranks` wrote."""
    expected, checkpoint = tiny.build(), folder / backend / "run/checkpoint-1"
    with _step("verify and export"):
        _command("verify", checkpoint)
        _command("export", checkpoint, folder / backend / "export")
    for source in (checkpoint, folder / backend / "saved", folder / backend / "export"):
        with _step(f"from_pretrained of {source.name}"):
            _assert_opens(tiny, source, expected)


def stock_on_ranks(tiny: Tiny, folder: Path, backend: str) -> None:
    """The control for `on_ranks`: one step of stock Trainer, which not every architecture survives when sharded."""
    enable_cpu_sharding()
    trainer = _trainer(tiny, tiny.build(), folder / "stock", backend, base=Trainer, save_strategy="no")
    trainer.train()
    assert live_backend(trainer.model_wrapped) == BACKENDS[backend].live


def _plain_round_trip(tiny: Tiny, expected: torch.nn.Module, folder: Path) -> UpstreamError | None:
    try:
        tiny.build().save_pretrained(folder)
        _assert_opens(tiny, folder, expected)
    except Exception as error:
        return UpstreamError(brief(error))
    return None


def _trainer(tiny: Tiny, model: torch.nn.Module, folder: Path, backend: str, base=FSDPSafeTrainer, **changes):
    """Its learning rate is zero: there is optimizer state to save, and the weights stay those that are expected."""

    class AnyModelTrainer(base):
        def compute_loss(self, model, inputs, **_):
            if backend == "single":
                return sum(param.square().mean() for param in model.parameters() if param.numel())
            self.model.eval()
            return logits_in(model(**tiny.inputs)).tanh().mean()

    blocks = sorted({type(module).__name__ for module in model.modules()} & set(model._no_split_modules or ()))
    wrapping = {"transformer_layer_cls_to_wrap": blocks} if blocks else {"auto_wrap_policy": "NO_WRAP"}
    settings = {"max_steps": 1, "save_steps": 1, "learning_rate": 0, "max_grad_norm": 0, "remove_unused_columns": False}
    settings |= {"use_cpu": True, "disable_tqdm": True, "report_to": [], **arguments_for(backend, wrapping), **changes}
    given = {} if base is Trainer else {"safe_config": FSDPSafeConfig(timeout=30, fallback="never", async_save=False)}
    rows = [{"unused": [0]}] * 32
    return AnyModelTrainer(model, TrainingArguments(str(folder / "run"), **settings), train_dataset=rows, **given)


def _assert_opens(tiny: Tiny, folder: Path, expected: torch.nn.Module) -> None:
    _assert_same(tiny, tiny.kind.from_pretrained(folder), expected)


def _assert_same(tiny: Tiny, model: torch.nn.Module, expected: torch.nn.Module) -> None:
    """The tensors are compared too, since a forward pass on text never reaches a vision tower."""
    actual, wanted = model.state_dict(), expected.state_dict()
    assert actual.keys() == wanted.keys(), f"the names differ: {sorted(actual.keys() ^ wanted.keys())[:3]}"
    wrong = [name for name in wanted if not torch.equal(actual[name], wanted[name])]
    assert not wrong, f"{len(wrong)} tensors differ: {wrong[:3]}"
    torch.testing.assert_close(tiny.output_of(model), tiny.output_of(expected))


def _assert_same_layout(folder: Path, plain: Path) -> None:
    """Programs other than transformers read these files too, and know only the names on the Hub."""
    ours, theirs = (load_file(place / "model.safetensors").keys() for place in (folder, plain))
    assert ours == theirs, f"only here: {sorted(ours - theirs)[:3]}; only in stock's: {sorted(theirs - ours)[:3]}"


def _command(*words: object) -> None:
    result = CliRunner().invoke(commands, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


@contextlib.contextmanager
def _step(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise StepError(f"{name}: {brief(error)}") from error
