"""Tries the options that can change how weights and optimizer state lie in memory: `python -m tests.sweeps.options`.

Each case must resume exactly, open with plain transformers, and continue on another backend, or be refused by name.
Where a case cannot train, stock Trainer is given the same run, and must fail too.
"""

import argparse
import dataclasses
import functools
import importlib.util
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import tests.conftest  # noqa: F401

# isort: split
import pytest
import torch
from deepspeed.ops.op_builder import FusedAdamBuilder
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import set_seed
from transformers.training_args import OptimizerNames

from tests.support import models
from tests.support.backends import shape_of, zero_config
from tests.support.ranks import launch
from tests.support.stock import train_stock
from tests.support.training import At, assert_close, assert_same, train, trained
from trainer_fsdp_fix import enable_cpu_sharding


@dataclasses.dataclass
class Case:
    """`options` are for the run that saves, `model` and `shared` for the one on `other` too."""

    backend: str
    options: dict = dataclasses.field(default_factory=dict)
    other: str = "fsdp2"
    model: object = models.llama
    shared: dict = dataclasses.field(default_factory=dict)
    ranks: int | None = None
    refusal: str = ""
    """What an error may name instead of the run starting or moving."""
    tolerance: float = 2e-5


class Oddities(nn.Module):
    """Parameters of unusual kinds, each of which counts in the output."""

    _no_split_modules = ("Linear",)

    def __init__(self, kind):
        super().__init__()
        self.embed, self.head = nn.Embedding(models.VOCABULARY, 6), nn.Linear(6, models.VOCABULARY)
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)
        self.scale = nn.Parameter(torch.tensor(1.5) if kind == "0-d" else torch.full((1,), 1.5))
        self.cube = nn.Parameter(torch.randn(2, 3, 6))
        if kind == "permuted":
            self.cube.data = self.cube.data.permute(2, 0, 1).contiguous().permute(1, 2, 0)
        elif kind == "gaps":
            self.cube.data = torch.randn(2, 3, 12)[..., ::2]
        elif kind == "empty":
            self.nothing = nn.Parameter(torch.zeros(0, 6))
        elif kind == "shared module":
            self.second = self.first
        elif kind == "shared parameter":
            self.twin = self.cube
        elif kind == "mixed dtypes":
            self.second.double()
        elif kind == "frozen 16-bit":
            self.second.bfloat16().requires_grad_(False)

    def forward(self, input_ids, labels=None):
        hidden = self.first(self.embed(input_ids) @ self.cube.reshape(6, 6)).tanh() * self.scale
        hidden = self.second(hidden.to(self.second.weight.dtype)).to(hidden.dtype)
        logits = self.head(hidden + (self.nothing.sum() if hasattr(self, "nothing") else 0))
        return {
            "loss": nn.functional.cross_entropy(logits.flatten(0, 1), input_ids.roll(1, 1).flatten()),
            "logits": logits,
        }


def partly_frozen():
    model = models.llama()
    model.model.layers[0].mlp.requires_grad_(False)
    return model


def uncompiled(**sizes):
    """DeepSpeed's Muon and torchao's optimizers would spend a minute in each rank on compiling their updates."""
    torch.compiler.set_stance("force_eager")
    return models.llama(**sizes)


def zero_cases():
    """The options are those of DeepSpeed's `zero/config.py`, and its precision settings, that touch a flat buffer."""

    def case(backend, zero=(), config=(), **fields):
        settings = zero_config(backend, **dict(zero)) | dict(config)
        return Case(backend, {"deepspeed": settings, **fields.pop("options", {})}, **fields)

    bf16 = {"options": {"bf16": True}, "tolerance": 0.03}
    robin, aligned = {"round_robin_gradients": True}, {"parameter_alignment": True}
    for backend in ("zero1", "zero2", "zero2_offload"):
        yield f"{backend} round_robin_gradients", case(backend, robin)
        yield (
            f"{backend} parameter_alignment",
            case(backend, aligned, model=functools.partial(Oddities, "0-d"), other="ddp"),
        )
    yield "zero2 round robin on 3 ranks", case("zero2", robin, ranks=3)
    yield "zero2 round robin, aligned", case("zero2", robin | aligned, model=functools.partial(Oddities, "1-d"))
    yield "zero2 round robin, partly frozen", case("zero2", robin, model=partly_frozen)
    yield "zero2 round robin, bf16", case("zero2", robin, **bf16)
    yield "zero1 bf16, fp32 gradients", case("zero1", robin, {"data_types": {"grad_accum_dtype": "fp32"}}, **bf16)
    for option, value in {
        "contiguous_gradients": False,
        "reduce_scatter": False,
        "allgather_partitions": False,
        "allgather_bucket_size": 64,
        "use_multi_rank_bucket_allreduce": False,
        "overlap_comm": False,
        "elastic_checkpoint": True,
        "legacy_stage1": True,
    }.items():
        yield f"zero2 {option}", case("zero2", {option: value})
    for option, value in {
        "sub_group_size": 1,
        "stage3_param_persistence_threshold": 10**6,
        "stage3_model_persistence_threshold": 30,
        "stage3_module_granularity_threshold": 10**6,
        "stage3_use_all_reduce_for_fetch_params": True,
        "stage3_allgather_sequential": True,
        "stage3_max_live_parameters": 0,
        "memory_efficient_linear": False,
        "contiguous_gradients": False,
        "leaf_module": {"name_suffixes": ["mlp"]},
        "zero_quantized_weights": True,
        "zero_quantized_gradients": True,
    }.items():
        yield f"zero3 {option}", case("zero3", {option: value})
    yield "zero3 hpZ, partly frozen", case("zero3", {"zero_hpz_partition_size": 2}, model=partly_frozen, ranks=4)
    yield "zero3 offload, partly frozen", case("zero3_offload", model=partly_frozen)
    yield "zero3 bf16", case("zero3", **bf16)
    offload = {"device": "cpu", "pin_memory": False}
    for name, backend, zero, refusal in [
        ("quantised frozen weights", "zero3", {"zero_quantized_nontrainable_weights": True}, "quantised frozen"),
        ("partial offload", "zero3_offload", {"offload_optimizer": offload | {"ratio": 0.5}}, "partial offload"),
        ("super_offload", "zero3_offload", {"offload_optimizer": offload | {"super_offload": True}}, "SuperOffload"),
        ("zenflow", "zero2_offload", {"zenflow": {}}, "ZenFlow"),
        ("zenflow", "zero3_offload", {"zenflow": {}}, "ZenFlow"),
        ("reflow", "zero3_offload", {"reflow": {}}, "Reflow"),
    ]:
        yield f"{backend} {name}", case(backend, zero, refusal=refusal, **bf16)
    for backend in ("zero2", "zero3"):
        low = {"enabled": True, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
        yield f"{backend} bf16 masters", case(backend, config={"bf16": low}, **bf16)
        autocast = {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}
        yield f"{backend} torch_autocast", case(backend, config=autocast, tolerance=0.03)
    for backend in ("zero1", "zero2", "zero3"):
        for torch_adam in (True, False):
            muon = {"optimizer": {"type": "Muon", "params": {"lr": "auto", "torch_adam": torch_adam}}}
            yield (
                f"{backend} Muon, torch_adam={torch_adam}",
                case(backend, {"reduce_scatter": False}, muon, model=uncompiled, refusal="Muon"),
            )


def fsdp_cases():
    """The arguments of `FullyShardedDataParallel` and `fully_shard` that decide what a shard holds."""
    for backend in ("fsdp1", "fsdp1-flat", "grad-op", "no-shard", "hybrid", "hybrid-zero2"):
        yield f"{backend} column-major", Case(backend, model=models.column_major, other="ddp")
    for backend in ("fsdp1", "fsdp1-flat"):
        yield f"{backend} channels_last", Case(backend, model=models.convnext, other="ddp", ranks=3, tolerance=1e-4)
    yield "ddp channels_last", Case("ddp", model=models.convnext, other="fsdp1", tolerance=1e-4)
    for backend in ("fsdp1", "fsdp1-flat", "fsdp2"):
        for name, config in {
            "one unit": {"auto_wrap_policy": "NO_WRAP"},
            "small units": {"auto_wrap_policy": "SIZE_BASED_WRAP", "min_num_params": 200},
            "activation checkpointing": {"activation_checkpointing": True},
            "cpu offload": {"cpu_offload": True, "offload_params": True},
        }.items():
            build = functools.partial(models.llama, tie_word_embeddings=False, use_cache=False)
            yield f"{backend} {name}", Case(backend, {"fsdp_config": config}, "zero2", build)
        yield f"{backend} bf16", Case(backend, {"bf16": True}, "ddp", tolerance=0.03)
        yield f"{backend} compiled", Case(backend, {"torch_compile_backend": "eager"}, "ddp")
    yield "fsdp1 partly frozen", Case("fsdp1", model=partly_frozen)
    yield "hsdp", Case("hsdp", other="fsdp1")
    for name, options in {
        "no resharding": {"reshard_after_forward": False},
        "resharding to 2 ranks": {"reshard_after_forward": 2},
        "bf16 policy": {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)},
        "layers as one unit": {"together": True},
    }.items():
        sharded = {"model": functools.partial(_sharded_by_hand, **options)}
        ranks = 4 if "2 ranks" in name else None
        yield f"fsdp2 {name}", Case("fsdp2", sharded, "ddp", ranks=ranks, tolerance=0.03 if "bf16" in name else 2e-5)


def parameter_cases():
    kinds = ("permuted", "gaps", "0-d", "empty", "shared module", "shared parameter", "mixed dtypes", "frozen 16-bit")
    for kind in kinds:
        for backend in ("ddp", "fsdp1", "fsdp1-flat", "fsdp2", "zero2", "zero3"):
            # DeepSpeed casts the whole model to one type, so it computes other values than the others do.
            is_cast = kind in ("mixed dtypes", "frozen 16-bit")
            other = "ddp" if backend != "ddp" else "single"
            case = Case(backend, {}, other, functools.partial(Oddities, kind), tolerance=0.05 if is_cast else 1e-4)
            if kind == "gaps":  # Fused AdamW steps such a tensor differently under DDP, even without a resume.
                case = dataclasses.replace(case, refusal="cube", shared={"optim": "adamw_torch"})
            yield f"{backend} {kind}", case


def optimizer_cases():
    """Each is saved at an evaluated step, where a schedule-free optimizer has changed the weights."""
    for name in (name.value for name in OptimizerNames):
        shared = {"optim": name, "given": {"callbacks": [At(3, _evaluate)]}}
        if name.startswith(("galore", "apollo")):
            shared |= {"optim_target_modules": ["mlp"], "optim_args": "rank=4"}
        if name.startswith("schedule_free"):
            shared |= {"lr_scheduler_type": "constant"}
        build = functools.partial(uncompiled, hidden_size=64, intermediate_size=128)  # Large enough to be quantised.
        pairs = [("ddp", "single"), ("fsdp1", "fsdp2"), ("fsdp2", "ddp"), ("zero2", "fsdp1")]
        if name.endswith(("32bit", "rmsprop_bnb")):  # Their state moves, but bitsandbytes cannot step under FSDP2.
            pairs[1] = ("fsdp1", "zero2")
        if name.endswith(
            ("layerwise", "lomo")
        ):  # These step during the backward pass, which works in one process only.
            pairs = [("single", "single"), ("ddp", "single")]
        for backend, other in pairs:
            # These update a tensor by its own statistics or in blocks, so other shards give other steps.
            by_tensor = name == "stable_adamw" and backend != "ddp"
            tolerance = 0.2 if by_tensor else 0.02 if "bit" in name or "anyprecision" in name else 2e-3
            case = Case(backend, {}, other, build, shared, refusal="optimizer", tolerance=tolerance)
            yield f"{backend} optim={name}", case


def all_cases():
    return dict([*zero_cases(), *fsdp_cases(), *parameter_cases(), *optimizer_cases()])


def try_case(folder, case):
    """Returns how the case ended. Raises if that is wrong."""
    options = {"model": case.model, **case.shared, **case.options}
    shape = {"ranks": case.ranks} if case.ranks else shape_of(case.backend)
    outcomes = launch(lambda: train(folder / "whole", case.backend, **options), **shape)
    if error := next((outcome.error for outcome in outcomes if outcome.error), None):
        if error.startswith("UnsupportedSetupError") and case.refusal and case.refusal in error:
            assert not list(folder.glob("whole/checkpoint-*"))
            return "refused at the start"
        assert error != "hung", "It timed out. If DeepSpeed was compiling an op, delete its lock file and try again."
        stock = launch(lambda: _train_stock(folder / "stock", case.backend, options), **shape)
        assert any(outcome.error for outcome in stock), outcomes[0].log[-3000:]
        return f"stock cannot train it here ({error.splitlines()[0][:110]})"
    whole = [outcome.value for outcome in outcomes]
    _assert_opens(folder / "whole/checkpoint-6", whole[0].logits, case)
    shutil.copytree(folder / "whole/checkpoint-3", folder / "parts/checkpoint-3")
    assert_same(trained(folder / "parts", case.backend, ranks=case.ranks, resume=True, **options), whole, resumed_at=3)
    resume = {"resume": folder / "whole/checkpoint-3", "model": case.model, **case.shared}
    moved = launch(lambda: train(folder / "moved", case.other, **resume), **shape_of(case.other))
    if error := moved[0].error:
        if error.startswith("OptimizerMismatchError") and case.refusal and case.refusal in error:
            return "exact; the move is refused"
        stock = launch(lambda: _train_stock(folder / "stock", case.other, {"model": case.model, **case.shared}))
        assert stock[0].error, moved[0].log[-3000:]
        return f"exact; stock cannot train it on the other backend ({error.splitlines()[0][:110]})"
    assert_close([outcome.value for outcome in moved], whole, tolerance=case.tolerance)
    return "exact, and moves"


def _evaluate(control):
    control.should_evaluate = True


def _train_stock(folder, backend, options):
    train_stock(folder, backend, **options, save_strategy="no")


def _assert_opens(folder, logits, case):
    set_seed(1)
    model = case.model()
    if hasattr(model, "from_pretrained"):
        model = type(model).from_pretrained(folder, dtype=torch.float32)
    else:
        model.load_state_dict(load_file(folder / "model.safetensors"))
    torch.testing.assert_close(models.logits_of(model), logits, atol=0.03 if case.tolerance >= 0.03 else 1e-5, rtol=0)


def _sharded_by_hand(together=False, **options):
    enable_cpu_sharding()
    model = models.llama()
    for unit in [list(model.model.layers)] if together else model.model.layers:
        fully_shard(unit, **options)
    return fully_shard(model, **options)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sweeps.options", description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cases with one of these in their name")
    words, endings = parser.parse_args().words, Counter()
    for package in ("bitsandbytes", "torchao.optim"):  # Once here, instead of in each forked rank.
        if importlib.util.find_spec(package.partition(".")[0]):
            importlib.import_module(package)
    FusedAdamBuilder().load(verbose=False)
    for name, case in all_cases().items():
        if not words or any(word in name for word in words):
            began = time.monotonic()
            with tempfile.TemporaryDirectory() as folder:
                try:
                    ending = try_case(Path(folder), case)
                except (Exception, pytest.fail.Exception) as error:
                    ending = f"FAILED ({type(error).__name__}: {str(error)[-1500:]})"
            print(f"{name}: {ending} [{time.monotonic() - began:.0f} s]", flush=True)
            endings[ending.partition(" (")[0]] += 1
    print(*(f"{count:4} {ending}" for ending, count in endings.most_common()), sep="\n")
    return bool(endings["FAILED"])


if __name__ == "__main__":
    sys.exit(main())
