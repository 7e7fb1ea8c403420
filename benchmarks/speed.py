"""Saves and loads: ours, stock Trainer's, torch's and the limits, taking turns in one job."""

import collections
import functools
import os
import random
import shutil

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._state_dict_utils import _create_cpu_state_dict
from torch.distributed.checkpoint.state_dict import get_state_dict
from transformers import Trainer

from benchmarks.measure import context_of, copier, forget, load, save, stall_and_total, warm_trainer
from tests.support.device import ON_GPU, allow_sharding
from tests.support.ranks import rank
from trainer_fsdp_fix import bundled_config


def saves(root, rounds):
    """Leaves `ours` and `dcp` behind for `loads`."""
    trainer = warm_trainer(root / "work", "fsdp2", safe={"async_save": True})
    (copy, host), results = copier(trainer), collections.defaultdict(list)
    state = functools.partial(_dcp_state, trainer)

    def write():
        with (root / f"work/bare-{rank()}").open("wb", buffering=0) as file:
            for tensor in host:
                file.write(tensor.numpy().data)
            os.fsync(file.fileno())

    contenders = {
        "limit: one copy": lambda: stall_and_total(copy),
        "limit: write and fsync": lambda: stall_and_total(write),
        "ours, background": lambda: save(trainer, background=True),
        "ours, blocking": lambda: save(trainer),
        "dcp.async_save": dcp_async_saver(trainer, root / "work/dcp"),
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
    _empty(root / "work")
    save(trainer)
    dcp.save(state(), checkpoint_id=root / "dcp")
    if rank() == 0:
        next((root / "work").glob("checkpoint-*")).rename(root / "ours")
    return dict(results)


def dcp_async_saver(trainer, folder):
    """Returns a function that times one `async_save` into reused buffers."""
    group, writer = dist.new_group(backend="gloo"), dcp.FileSystemWriter(folder, cache_staged_state_dict=True)
    # It would pin on a CPU too.
    writer.state_dict_cache = _create_cpu_state_dict(_dcp_state(trainer), pin_memory=ON_GPU)

    def timed():
        futures = []
        return stall_and_total(
            lambda: futures.append(dcp.async_save(_dcp_state(trainer), storage_writer=writer, process_group=group)),
            lambda: futures[0].result(),
        )

    return timed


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

    contenders = {
        "limit: read": read,
        "read twice": lambda: [read(), read()],
        "ours": lambda: load(trainer, root / "ours"),
        "dcp.load": lambda: dcp.load(_dcp_state(trainer), checkpoint_id=root / "dcp"),
    }
    # A virtual machine hands free memory back to its host every few seconds, and the next read pays for that. In a
    # fixed order, that is always the same one.
    order = random.Random(0)
    for _ in range(rounds):
        for name, contender in order.sample(list(contenders.items()), len(contenders)):
            forget(root)
            results[name].append(stall_and_total(contender))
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


def _empty(folder):
    dist.barrier()
    if rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)
        (folder / "dcp").mkdir(parents=True)
    dist.barrier()
