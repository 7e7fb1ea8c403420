"""Memory, frozen weights, and how time grows with the work."""

import contextlib
import os
import shutil
import statistics

import torch
import torch.distributed as dist
from click.testing import CliRunner
from torch.distributed.fsdp import fully_shard

from benchmarks.measure import (
    SMOLLM2_135M,
    anonymous_memory,
    context_of,
    load,
    local_state,
    peak_memory,
    save,
    stall_and_total,
    synchronise,
    warm_trainer,
)
from tests.support import models
from trainer_fsdp_fix import bundled_config, load_pretrained
from trainer_fsdp_fix.cli.main import commands
from trainer_fsdp_fix.hf.trainer.finished_step import FinishedStep, HeldModels
from trainer_fsdp_fix.hf.trainer.unattended.step_exchange import StepExchange


def save_memory(root):
    trainer = warm_trainer(root, "fsdp2", safe={"async_save": True}, save_total_limit=1)
    added = {"this rank's state": sum(tensor.nbytes for tensor in local_state(trainer))}
    for name, background in (("blocking", False), ("background", True)):
        with peak_memory() as peak:
            save(trainer, background=background)
        added[name] = peak[0]
    return added


def growth(root):
    """Memory added between the 5th and the 50th save of a smaller model."""
    trainer = warm_trainer(root, "fsdp2", lambda: sized(256, 4), safe={"async_save": True}, save_total_limit=1)
    sizes = [save(trainer, background=True) and anonymous_memory() for _ in range(50)]
    return sizes[-1] - sizes[4]


def frozen(root):
    """Bytes in new files of a second checkpoint, over the trainable state. Three of 30 layers are trained."""

    def build():
        model = models.llama(**SMOLLM2_135M).requires_grad_(False)
        model.model.layers[-3:].requires_grad_(True)
        return model

    trainer = warm_trainer(root, "fsdp2", build)
    save(trainer)
    save(trainer)
    written = sum(
        p.stat().st_size for p in (root / "checkpoint-3").rglob("*") if p.is_file() and p.stat().st_nlink == 1
    )
    return written / (3 * sum(weight.spec.nbytes for weight in context_of(trainer).model().weights if weight.trainable))


def seconds_for(root, width, layers):
    trainer = warm_trainer(root, "fsdp2", lambda: sized(width, layers))
    saves = [save(trainer)["total"] for _ in range(4)][1:]
    loads = [stall_and_total(lambda: load(trainer, root / "checkpoint-5"))["total"] for _ in range(3)]
    return {"blocking save": statistics.median(saves), "load": statistics.median(loads)}


def beside_checkpoints(root):
    """Seconds for a small model's blocking save and pruning, in a folder with 1 milestone and in one with 1,000."""
    trainers, options = {}, {"safe": {"keep_every": 1000}, "save_total_limit": 1}
    for count in (1, 1000):
        trainers[count] = warm_trainer(root / str(count), "fsdp2", lambda: sized(16, 10), **options)
        save(trainers[count])
        for step in range(1000, 1000 * count + 1, 1000) if dist.get_rank() == 0 else ():
            folder = root / str(count)
            shutil.copytree(folder / "checkpoint-2", folder / f"checkpoint-{step}", copy_function=os.link)
    with contextlib.ExitStack() as stack:
        for count, trainer in trainers.items():  # As `train()` does.
            stack.enter_context(context_of(trainer).manager.folders.owning(root / str(count)))
        rounds = [{count: save(trainer)["total"] for count, trainer in trainers.items()} for _ in range(31)]
    return {str(count): statistics.median(one[count] for one in rounds[1:]) for count in trainers}


def layout_check(root, backend):
    """Seconds for the check before step 1, and for a forward pass of one token, which does little but gather."""
    options = {"deepspeed": bundled_config(backend)} if backend.startswith("zero") else {}
    trainer = warm_trainer(root, backend, **options)
    token = models.PROBE[:1, :1].to(trainer.args.device)

    def check():
        context_of(trainer).manager.forget_layouts()
        context_of(trainer).check_layout(with_optimizer=True)

    def forward():
        with torch.no_grad():
            trainer.model_wrapped(input_ids=token)
        synchronise()

    rounds = [(stall_and_total(check)["total"], stall_and_total(forward)["total"]) for _ in range(6)]
    checks, forwards = zip(*rounds[1:], strict=True)
    with peak_memory() as peak:
        check()
    return {"seconds": statistics.median(checks), "forward pass": statistics.median(forwards), "memory": peak[0]}


def between_steps(root, backend):
    """Seconds that each step spends on the exchange, and with `save_on_error` on holding its state."""
    options = {"deepspeed": bundled_config(backend)} if backend.startswith("zero") else {}
    context = context_of(warm_trainer(root, backend, **options))
    exchange = StepExchange(context, seconds_left=1e6)

    def exchanges():
        for _ in range(100):
            exchange.agree()

    def hold():
        FinishedStep(context, HeldModels.of(context), owes_evaluation=False)
        synchronise()

    return {
        "exchange": statistics.median(stall_and_total(exchanges)["total"] / 100 for _ in range(5)),
        "save_on_error": statistics.median(stall_and_total(hold)["total"] for _ in range(5)),
    }


def pretrained_memory(folder):
    """On the CPU, where the shard is host memory too."""
    dist.init_process_group("gloo")
    with torch.device("meta"):
        model = models.llama(**SMOLLM2_135M)
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    with peak_memory() as peak:
        load_pretrained(model, folder)
    return {"shard": sum(param.to_local().nbytes for param in model.parameters()), "peak": peak[0]}


def export_memory(folder, out):
    with peak_memory() as peak:
        CliRunner().invoke(commands, ["export", str(folder), str(out), "--dtype", "bf16"], catch_exceptions=False)
    assert (out / "model.safetensors").exists()
    return peak[0]


def sized(width, layers):
    return models.llama(hidden_size=width, intermediate_size=4 * width, num_hidden_layers=layers)
