"""Saves and loads: ours, stock Trainer's, torch's and the limits, taking turns in one job."""

import collections
import functools
import os
import shutil
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._state_dict_utils import _create_cpu_state_dict
from torch.distributed.checkpoint.state_dict import get_state_dict
from transformers import Trainer

from benchmarks.measure import context_of, copier, forget, save, stall_and_total, synchronise, warm_trainer
from tests.support import models
from tests.support.device import ON_GPU, allow_sharding
from tests.support.ranks import rank
from trainer_fsdp_fix import bundled_config
from trainer_fsdp_fix.checkpoint.state.model_weights import ModelWeights
from trainer_fsdp_fix.checkpoint.state.optimizer import OptimizerState


def saves(root, rounds):
    """Leaves `ours` and `dcp` behind for `loads`."""
    trainer = warm_trainer(root / "work", "fsdp2", safe={"async_save": True})
    (copy, host), results = copier(trainer), collections.defaultdict(list)
    group, state = dist.new_group(backend="gloo"), functools.partial(_dcp_state, trainer)
    cached = dcp.FileSystemWriter(root / "work/dcp", cache_staged_state_dict=True)
    cached.state_dict_cache = _create_cpu_state_dict(state(), pin_memory=ON_GPU)  # It would pin on a CPU too.

    def write():
        with (root / f"work/bare-{rank()}").open("wb", buffering=0) as file:
            for tensor in host:
                file.write(tensor.numpy().data)
            os.fsync(file.fileno())

    def dcp_async():
        futures = []
        return stall_and_total(
            lambda: futures.append(dcp.async_save(state(), storage_writer=cached, process_group=group)),
            lambda: futures[0].result(),
        )

    contenders = {
        "limit: one copy": lambda: stall_and_total(copy),
        "limit: write and fsync": lambda: stall_and_total(write),
        "ours, background": lambda: save(trainer, background=True),
        "ours, blocking": lambda: save(trainer),
        "dcp.async_save": dcp_async,
        "dcp.save": lambda: stall_and_total(lambda: dcp.save(state(), checkpoint_id=root / "work/dcp")),
        "stock FSDP, full": lambda: _stock_save(trainer, "FULL_STATE_DICT"),
        "stock FSDP, sharded": lambda: _stock_save(trainer, "SHARDED_STATE_DICT"),
    }
    for number in range(rounds + 1):  # The first round makes plans and buffers, and is not counted.
        for name, contender in contenders.items():
            if number or not name.startswith("stock"):
                _empty(root / "work")
                timing = contender()
                if number:
                    results[name].append(timing)
    overlap = _slowdown(trainer)
    _empty(root / "work")
    save(trainer)
    dcp.save(state(), checkpoint_id=root / "dcp")
    if rank() == 0:
        next((root / "work").glob("checkpoint-*")).rename(root / "ours")
    return dict(results), overlap


def zero_saves(root, backend, rounds):
    allow_sharding()
    trainer, timings = warm_trainer(root / "work", backend, cls=Trainer, deepspeed=bundled_config(backend)), []
    for _ in range(rounds):
        _empty(root / "work")
        timings.append(stall_and_total(lambda: trainer._save_checkpoint(trainer.model_wrapped, None), os.sync))
    return timings


def loads(root, rounds):
    """From a cold page cache."""
    trainer = warm_trainer(root / "work", "fsdp2")
    context, results = context_of(trainer), collections.defaultdict(list)
    paths = sorted((root / "ours").rglob("*.safetensors"))
    shares = [path.stat().st_size // context.ranks.size for path in paths]
    buffer = torch.zeros(max(shares), dtype=torch.uint8).numpy().data

    def read():
        for path, share in zip(paths, shares, strict=True):
            with path.open("rb", buffering=0) as file:
                file.seek(rank() * share)
                file.readinto(buffer[:share])

    def ours():
        items = [ModelWeights("model", context.model().backend), OptimizerState("optimizer", context.optimizer())]
        context.manager.load(context.manager.open(root / "ours"), items)
        synchronise()

    for _ in range(rounds):
        for name, load in {
            "limit: read": read,
            "ours": ours,
            "dcp.load": lambda: dcp.load(_dcp_state(trainer), checkpoint_id=root / "dcp"),
        }.items():
            forget(root)
            results[name].append(stall_and_total(load))
    return dict(results)


def _dcp_state(trainer):
    return dict(zip(("model", "optimizer"), get_state_dict(trainer.model, trainer.optimizer.optimizer), strict=True))


def _stock_save(trainer, state_dict_type):
    stock = object.__new__(Trainer)
    vars(stock).update(vars(trainer))
    plugin = stock.accelerator.state.fsdp_plugin
    plugin.state_dict_config = plugin.optim_state_dict_config = None
    plugin.set_state_dict_type(state_dict_type)
    return stall_and_total(lambda: stock._save_checkpoint(stock.model, None), os.sync)


def _slowdown(trainer):
    """Seconds for three steps alone, and for three that start with a save in the background."""
    batch = models.PROBE.to(trainer.args.device)

    def steps():
        began = time.perf_counter()
        for _ in range(3):
            trainer.model(input_ids=batch, labels=batch).loss.backward()
            trainer.optimizer.step()
            trainer.optimizer.zero_grad()
        synchronise()
        return time.perf_counter() - began

    alone = min(steps(), steps())
    with trainer._fsdp_safe.checkpointer.scheduled():
        trainer._save_checkpoint(trainer.model, None)
    beside = steps()
    context_of(trainer).manager.wait()
    return {"three steps alone": alone, "three steps beside a save": beside}


def _empty(folder):
    dist.barrier()
    if rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)
        (folder / "dcp").mkdir(parents=True)
    dist.barrier()
