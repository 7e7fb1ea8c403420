"""The ways of training that the tests run, and how to ask transformers for each."""

import json
import os
from pathlib import Path
from typing import NamedTuple

import deepspeed
import torch
from accelerate import DeepSpeedPlugin, FullyShardedDataParallelPlugin, ParallelismConfig
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from tests.support import parallel
from trainer_fsdp_fix import bundled_config
from trainer_fsdp_fix.hf.compat import IS_V5


class Backend(NamedTuple):
    live: str
    version: int = 0
    strategy: str = "FULL_SHARD"
    use_orig_params: bool = True
    stage: int = 0
    tp_size: int = 1


BACKENDS = {
    "single": Backend("unsharded"),
    "ddp": Backend("DDP"),
    "fsdp2": Backend("FSDP2", 2),
    "hsdp": Backend("FSDP2 HSDP", 2),
    "on-load": Backend("FSDP2"),
    "fsdp1": Backend("FSDP1 FULL_SHARD", 1),
    "fsdp1-flat": Backend("FSDP1 FULL_SHARD", 1, use_orig_params=False),
    "grad-op": Backend("FSDP1 SHARD_GRAD_OP", 1, "SHARD_GRAD_OP"),
    "no-shard": Backend("FSDP1 NO_SHARD", 1, "NO_SHARD"),
    "hybrid": Backend("FSDP1 HYBRID_SHARD", 1, "HYBRID_SHARD", use_orig_params=False),
    "hybrid-zero2": Backend("FSDP1 _HYBRID_SHARD_ZERO2", 1, "HYBRID_SHARD_ZERO2"),
    "zero1": Backend("ZeRO-1", stage=1),
    "zero2": Backend("ZeRO-2", stage=2),
    "zero3": Backend("ZeRO-3", stage=3),
    "zero2_offload": Backend("ZeRO-2 offload", stage=2),
    "zero3_offload": Backend("ZeRO-3 offload", stage=3),
}
MODEL_PARALLEL = {
    "zero2-tp": Backend("ZeRO-2 TP", stage=2, tp_size=2),
    "zero2-packed-tp": Backend("ZeRO-2 TP", stage=2, tp_size=2),
    "zero3-tp": Backend("ZeRO-3 TP", stage=3, tp_size=2),
    "tp": Backend("TP", tp_size=2),
    "tp4": Backend("TP", tp_size=4),
    "fsdp-tp": Backend("FSDP2 TP", tp_size=2),
    "hsdp-tp": Backend("FSDP2 HSDP TP", tp_size=2),
    "ep": Backend("FSDP2 EP"),
    "fsdp-ep": Backend("FSDP2 EP"),
    "fsdp-tp-ep": Backend("FSDP2 TP EP", tp_size=2),
}
BACKENDS |= MODEL_PARALLEL


def shape_of(name):
    """Options for `run`: the fewest ranks on which this backend is what its name says."""
    if name in parallel.LAYOUTS:
        return {"ranks": parallel.ranks_of(name)}
    if BACKENDS[name].tp_size > 1:
        return {"ranks": 4}
    return {"ranks": 4, "nodes": 2} if name in ("hsdp", "hybrid", "hybrid-zero2") else {"ranks": 1 + (name != "single")}


def zero_config(name, **changes):
    """The bundled config, with buckets to suit a tiny model, several sub-groups and no gather at a save."""
    config = json.loads(Path(bundled_config(name.replace("1", "2").partition("-")[0])).read_text())
    small = {"stage": BACKENDS[name].stage, "reduce_bucket_size": 10_000}
    if BACKENDS[name].stage == 3:
        small |= {"sub_group_size": 600, "stage3_param_persistence_threshold": 20}
        small |= {"stage3_gather_16bit_weights_on_model_save": False}
    config["zero_optimization"] |= small | changes
    if BACKENDS[name].tp_size > 1:
        config["tensor_parallel"] = {"autotp_size": BACKENDS[name].tp_size}
    if name == "zero2-packed-tp":
        config["tensor_parallel"]["partition_config"] = {
            "use_default_specs": False,
            "layer_specs": parallel.PACKED_LAYERS,
        }
    return config


def arguments_for(name, fsdp_config=()):
    backend = BACKENDS[name]
    if backend.stage:
        return {"deepspeed": zero_config(name)}
    if not backend.version:
        return {}
    os.environ["FSDP_VERSION"] = str(backend.version)
    config = {"version": backend.version, "auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
    if backend.version == 1:
        os.environ["FSDP_SHARDING_STRATEGY"] = backend.strategy
        config |= {"use_orig_params": backend.use_orig_params, "reshard_after_forward": backend.strategy.lower()}
    arguments = {"fsdp": True if IS_V5 else f"{backend.strategy.lower()} auto_wrap"}
    arguments["fsdp_config"] = config | dict(fsdp_config)
    if name == "hsdp":
        per_node = int(os.environ["LOCAL_WORLD_SIZE"])
        nodes = int(os.environ["WORLD_SIZE"]) // per_node
        arguments["parallelism_config"] = ParallelismConfig(dp_replicate_size=nodes, dp_shard_size=per_node)
    return arguments


def live_backend(model):
    """Worked out without the package's help."""
    if isinstance(model, deepspeed.DeepSpeedEngine):
        offload = " offload" * model.zero_use_cpu_optimizer()
        is_cut = any(hasattr(param, "gather_params") for param in model.parameters())
        return f"ZeRO-{int(model.zero_optimization_stage())}{offload}{' TP' * is_cut}"
    for module in model.modules():
        if isinstance(module, FullyShardedDataParallel):
            return f"FSDP1 {module.sharding_strategy.name}"
    meshes = {param.device_mesh for param in model.parameters() if isinstance(param, DTensor)}
    axes = {name for mesh in meshes for name in mesh.mesh_dim_names or () if mesh[name].size() > 1}
    if axes & {"tp", "ep"}:
        words = {"fsdp": "FSDP2", "dp_replicate": "HSDP", "tp": "TP", "ep": "EP"}
        return " ".join(word for axis, word in words.items() if axis in axes)
    for param in model.parameters():
        if isinstance(param, DTensor):
            return "FSDP2 HSDP" if sum(size > 1 for size in param.device_mesh.shape) == 2 else "FSDP2"
    return (
        "DDP" if any(isinstance(m, torch.nn.parallel.DistributedDataParallel) for m in model.modules()) else "unsharded"
    )


def accelerator_options(name, policy="TRANSFORMER_BASED_WRAP"):
    """The same backends for a custom loop."""
    backend = BACKENDS[name]
    if backend.stage:
        return {
            "deepspeed_plugin": DeepSpeedPlugin(
                zero_config(name) | {"gradient_clipping": 0, "train_micro_batch_size_per_gpu": 6}
            )
        }
    if not backend.version:
        return {}
    settings = {"sharding_strategy": backend.strategy, "use_orig_params": backend.use_orig_params}
    settings = settings if backend.version == 1 else {}
    plugin = FullyShardedDataParallelPlugin(backend.version, auto_wrap_policy=policy, **settings)
    return {"fsdp_plugin": plugin}
