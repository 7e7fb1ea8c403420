"""Patches that make FSDP and accelerate shard on CPU ranks, where accelerate would silently train DDP."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, _optim_utils
from torch.distributed.fsdp._flat_param import FlatParamHandle
from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_param_group, _fully_shard

_enabled = False


def enable_cpu_sharding() -> None:
    """Make accelerate run on the CPU and honour its FSDP or DeepSpeed settings there, over gloo.

    Call it before `Accelerator()`. It lasts as long as the process. `FSDPSafeTrainer` calls it under `use_cpu=True`.
    """
    global _enabled
    os.environ.update(ACCELERATE_USE_CPU="true", ACCELERATE_TORCH_DEVICE="cpu", DS_ACCELERATOR="cpu")
    if not _enabled:
        _enabled = True
        _keep_plugins()
        _sync_module_states_by_broadcast()
        _patch_fsdp()
        _patch_older_fsdp2()


def _keep_plugins() -> None:
    upstream_init = AcceleratorState.__init__

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        is_new = "_mixed_precision" not in self._shared_state
        upstream_init(self, *args, **kwargs)
        if not is_new or self.distributed_type != DistributedType.MULTI_CPU:
            return
        if plugin := kwargs.get("fsdp_plugin"):
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, plugin
            if self._mixed_precision != "no":
                plugin.set_mixed_precision(self._mixed_precision)
        elif plugin := kwargs.get("deepspeed_plugin"):
            self.distributed_type, self.deepspeed_plugins = DistributedType.DEEPSPEED, plugin
            plugins = list(plugin.values()) if isinstance(plugin, dict) else [plugin]
            for each in plugins:
                each.set_mixed_precision(self._mixed_precision)
            plugins[0].select(_from_accelerator_state=True)
            self._mixed_precision = "no"  # DeepSpeed's config carries the precision from here on.
        self.device = torch.device("cpu")  # FSDP1 takes `cpu:0` for another device than its tensors'.
        PartialState._shared_state.update(distributed_type=self.distributed_type, device=self.device)

    AcceleratorState.__init__ = init


def _sync_module_states_by_broadcast() -> None:
    """FSDP1 refuses `sync_module_states` on the CPU. Its effect is that all ranks start from rank 0's tensors."""
    upstream_post_init, upstream_prepare = FullyShardedDataParallelPlugin.__post_init__, Accelerator.prepare_model

    def post_init(self: Any) -> None:
        efficient = _setting(self.cpu_ram_efficient_loading, "FSDP_CPU_RAM_EFFICIENT_LOADING")
        if int(self.fsdp_version or os.environ.get("FSDP_VERSION", 1)) != 1:
            upstream_post_init(self)
            return
        self.broadcast_first = efficient or _setting(self.sync_module_states, "FSDP_SYNC_MODULE_STATES")
        self.sync_module_states = self.cpu_ram_efficient_loading = False
        with _environment_kept("FSDP_CPU_RAM_EFFICIENT_LOADING"):
            upstream_post_init(self)

    def prepare_model(self: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        is_wrapped = any(isinstance(module, FullyShardedDataParallel) for module in model.modules())
        if not is_wrapped and getattr(getattr(self.state, "fsdp_plugin", None), "broadcast_first", False):
            for tensor in (*model.parameters(), *model.buffers()):
                dist.broadcast(tensor.detach(), 0)
        return upstream_prepare(self, model, *args, **kwargs)

    FullyShardedDataParallelPlugin.__post_init__ = post_init
    Accelerator.prepare_model = prepare_model


def _patch_fsdp() -> None:
    # FSDP1 "moves" gathered tensors to the CPU and frees the originals, which here are the same memory.
    FlatParamHandle.to_cpu = lambda self: contextlib.nullcontext()  # type: ignore[method-assign,assignment,return-value]
    unflatten: Any = _optim_utils._unflatten_orig_param_states
    _optim_utils._unflatten_orig_param_states = lambda *args: unflatten(*args[:-1], False)  # type: ignore[assignment]
    # The hybrid strategies shard among as many ranks as a node has devices.
    torch.cpu.device_count = lambda: int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    # Without a mesh, FSDP2 would take the machine's GPUs.
    _fully_shard._init_default_mesh = lambda *_, **__: init_device_mesh("cpu", (dist.get_world_size(),))  # type: ignore[attr-defined]


def _patch_older_fsdp2() -> None:
    for name in {"record_event", "wait_event"} - vars(torch.cpu.Stream).keys():  # They have nothing to do on a CPU.
        setattr(torch.cpu.Stream, name, lambda *_: torch.cpu.Event())
    if torch.__version__ < "2.8":  # gloo adds when asked to average. For fp16, FSDP2 does the dividing itself.
        factors: Any = _fsdp_collectives._get_gradient_divide_factors
        _fsdp_collectives._get_gradient_divide_factors = lambda *args: factors(*args[:2], torch.float16, *args[3:])  # type: ignore[assignment]
    if torch.__version__ >= "2.7":
        return
    upstream_copy = _fsdp_param_group.foreach_all_gather_copy_out

    def copy_out(result: Any, params: list[Any], *others: Any) -> None:
        """The CPU's kernel counts a gather as a change to the weights, and autograd then refuses the backward pass."""
        with contextlib.ExitStack() as versions:
            for output in (output for param in params for output in param.all_gather_outputs):
                versions.enter_context(torch.autograd._unsafe_preserve_version_counter(output))
            upstream_copy(result, params, *others)

    _fsdp_param_group.foreach_all_gather_copy_out = copy_out  # type: ignore[assignment]


def _setting(value: object, variable: str) -> bool:
    return str(os.environ.get(variable) if value is None else value).lower() in ("1", "true", "yes", "y", "on", "t")


@contextlib.contextmanager
def _environment_kept(variable: str) -> Iterator[None]:
    before = os.environ.get(variable, "false")
    try:
        yield
    finally:
        os.environ[variable] = before
