"""Patches that make FSDP and accelerate shard on CPU ranks, where accelerate would silently train DDP."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import DistributedType, patch_environment, str_to_bool
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel

from trainer_fsdp_fix.hf.patches.declaration import Lifetime, Patch, SideEffect, Versions, check_all, declared_in

_VARIABLES = {"ACCELERATE_USE_CPU": "true", "ACCELERATE_TORCH_DEVICE": "cpu", "DS_ACCELERATOR": "cpu"}

DEVICE_VARIABLES = SideEffect(
    ", ".join(f"`{name}`" for name in _VARIABLES),
    reason="Make accelerate and DeepSpeed choose the CPU.",
    lifetime=Lifetime.PROCESS,
)
STATE_INIT = Patch(
    "accelerate.state:AcceleratorState.__init__",
    reason="Keeps the FSDP or DeepSpeed plugin, which accelerate drops on the CPU.",
    lifetime=Lifetime.PROCESS,
)
PARTIAL_STATE = Patch(
    "accelerate.state:PartialState._shared_state",
    reason="Gets the same distributed type and device as `AcceleratorState`.",
    lifetime=Lifetime.PROCESS,
)
MULTI_DEVICE = Patch(
    "accelerate:Accelerator.multi_device",
    reason="Is true for CPU ranks while a `ParallelismConfig` is checked, which would refuse tensor parallelism there.",
    lifetime=Lifetime.BLOCK,
)
VALIDATE_PARALLELISM = Patch(
    "accelerate:ParallelismConfig._validate_accelerator",
    reason="Makes that check.",
    lifetime=Lifetime.PROCESS,
)
PROCESS_CONFIG = Patch(
    "transformers.integrations.deepspeed:HfTrainerDeepSpeedConfig.trainer_config_process",
    reason="Connects DeepSpeed to the CPU ranks as `TrainingArguments` are made, which accelerate does on GPUs only. "
    "ZeRO-3 needs that in `from_pretrained`, before any trainer exists, so `install()` sets this one off too.",
    lifetime=Lifetime.PROCESS,
)
PLUGIN_POST_INIT = Patch(
    "accelerate.utils:FullyShardedDataParallelPlugin.__post_init__",
    reason="Turns off `sync_module_states` and `cpu_ram_efficient_loading`, which FSDP1 refuses on the CPU.",
    lifetime=Lifetime.PROCESS,
)
EFFICIENT_LOADING = SideEffect(
    "`FSDP_CPU_RAM_EFFICIENT_LOADING`",
    reason="Put back after that `__post_init__`, which overwrites it. `from_pretrained` reads it.",
    lifetime=Lifetime.BLOCK,
)
PREPARE_MODEL = Patch(
    "accelerate:Accelerator.prepare_model",
    reason="Broadcasts rank 0's parameters and buffers first if either of those two settings was on.",
    lifetime=Lifetime.PROCESS,
)
TO_CPU = Patch(
    "torch.distributed.fsdp._flat_param:FlatParamHandle.to_cpu",
    reason="Does nothing. FSDP1 moves a gathered parameter to the CPU and frees the original, which here is the same "
    "memory.",
    lifetime=Lifetime.PROCESS,
)
UNFLATTEN_STATES = Patch(
    "torch.distributed.fsdp._optim_utils:_unflatten_orig_param_states",
    reason="Never offloads gathered optimizer state, for the same reason.",
    lifetime=Lifetime.PROCESS,
)
DEVICE_COUNT = Patch(
    "torch.cpu:device_count",
    reason="Returns the number of ranks on this node. The hybrid strategies shard among that many.",
    lifetime=Lifetime.PROCESS,
)
DEFAULT_MESH = Patch(
    "torch.distributed.fsdp._fully_shard._fully_shard:_init_default_mesh",
    reason="Returns a mesh of CPU ranks. FSDP2 would take the machine's GPUs.",
    versions=Versions("torch", since="2.11.dev0"),
    lifetime=Lifetime.PROCESS,
)
STREAM = Patch(
    "torch.cpu:Stream",
    reason="Gains `record_event` and `wait_event` if it lacks them. FSDP2 calls them, and they have nothing to do.",
    lifetime=Lifetime.PROCESS,
)
DIVIDE_FACTORS = Patch(
    "torch.distributed.fsdp._fully_shard._fsdp_collectives:_get_gradient_divide_factors",
    reason="Makes FSDP2 divide the gradients itself, as it does for fp16. gloo adds when it is asked to average.",
    versions=Versions("torch", before="2.8.dev0"),
    lifetime=Lifetime.PROCESS,
)
COPY_OUT = Patch(
    "torch.distributed.fsdp._fully_shard._fsdp_param_group:foreach_all_gather_copy_out",
    reason="Keeps the version counters of gathered weights. The CPU's kernel counts a gather as a change to them, and "
    "autograd then refuses the backward pass.",
    versions=Versions("torch", before="2.7.dev0"),
    lifetime=Lifetime.PROCESS,
)


def enable_cpu_sharding() -> None:
    """Make accelerate run on the CPU and honour its FSDP or DeepSpeed settings there, over gloo.

    Without it, accelerate drops those settings on the CPU and trains with DDP. Call it before the first
    `Accelerator()`. `FSDPSafeTrainer` calls it by itself when several CPU ranks are to shard. It patches accelerate and
    torch and sets environment variables for the rest of the process. A second call does no harm.

    Raises:
        UnsupportedSetupError: The installed torch or accelerate lacks something that must be patched. Nothing has been
            patched then.
    """
    _patch_once()
    os.environ.update(_VARIABLES)


def connect_deepspeed() -> None:
    """Tell DeepSpeed about the process group. Until then it counts one rank, and refuses a config for several."""
    import deepspeed

    deepspeed.init_distributed(deepspeed.get_accelerator().communication_backend_name())


def connect_deepspeed_with_arguments(is_wanted: Callable[[], bool]) -> None:
    """Make `TrainingArguments` for DeepSpeed on CPU ranks connect it, if `is_wanted()` at the time they are made."""
    upstream_process = PROCESS_CONFIG.get()

    @functools.wraps(upstream_process)
    def process(config: Any, args: Any, *others: Any, **kwargs: Any) -> None:
        upstream_process(config, args, *others, **kwargs)
        if is_wanted() and args.device.type == "cpu" and dist.is_initialized():
            os.environ["DS_ACCELERATOR"] = _VARIABLES["DS_ACCELERATOR"]
            connect_deepspeed()

    PROCESS_CONFIG.set(process)


@functools.cache
def _patch_once() -> None:
    check_all(declared_in(__name__))
    _keep_plugins()
    _allow_tensor_parallelism()
    connect_deepspeed_with_arguments(lambda: True)
    _sync_module_states_by_broadcast()
    _patch_fsdp1()
    _patch_fsdp2()


def _keep_plugins() -> None:
    upstream_init = STATE_INIT.get()

    def init(state: Any, *args: Any, **kwargs: Any) -> None:
        is_first = "_mixed_precision" not in state._shared_state
        upstream_init(state, *args, **kwargs)
        if not is_first or state.distributed_type != DistributedType.MULTI_CPU:
            return
        if plugin := kwargs.get("fsdp_plugin"):
            _select_fsdp(state, plugin)
        elif plugin := kwargs.get("deepspeed_plugin"):
            _select_deepspeed(state, plugin)
        state.device = torch.device("cpu")  # FSDP1 takes `cpu:0` for another device than that of its tensors.
        PARTIAL_STATE.get().update(distributed_type=state.distributed_type, device=state.device)

    STATE_INIT.set(init)


def _allow_tensor_parallelism() -> None:
    upstream_validate = VALIDATE_PARALLELISM.get()

    def validate(config: Any, accelerator: Any) -> None:
        multi_device = MULTI_DEVICE.get()
        MULTI_DEVICE.set(property(lambda one: one.use_distributed))
        try:
            upstream_validate(config, accelerator)
        finally:
            MULTI_DEVICE.set(multi_device)

    VALIDATE_PARALLELISM.set(validate)


def _select_fsdp(state: Any, plugin: Any) -> None:
    state.distributed_type = DistributedType.FSDP
    state.fsdp_plugin = plugin
    if state._mixed_precision != "no":
        plugin.set_mixed_precision(state._mixed_precision)


def _select_deepspeed(state: Any, given: Any) -> None:
    """Put the state on DeepSpeed. `given` is one plugin, or a dictionary of them whose first is the active one."""
    state.distributed_type = DistributedType.DEEPSPEED
    state.deepspeed_plugins = given
    plugins = list(given.values()) if isinstance(given, dict) else [given]
    for plugin in plugins:
        plugin.set_mixed_precision(state._mixed_precision)
    plugins[0].select(_from_accelerator_state=True)
    state._mixed_precision = "no"  # DeepSpeed's config carries the precision from here on.


def _sync_module_states_by_broadcast() -> None:
    """Replace FSDP1's `sync_module_states` by its effect, which is that all ranks start from rank 0's tensors."""
    upstream_post_init = PLUGIN_POST_INIT.get()
    upstream_prepare = PREPARE_MODEL.get()

    def post_init(plugin: Any) -> None:
        if int(plugin.fsdp_version or os.environ.get("FSDP_VERSION", 1)) != 1:
            upstream_post_init(plugin)
            return
        is_efficient = _is_on(plugin.cpu_ram_efficient_loading, "FSDP_CPU_RAM_EFFICIENT_LOADING")
        plugin.broadcast_first = is_efficient or _is_on(plugin.sync_module_states, "FSDP_SYNC_MODULE_STATES")
        plugin.sync_module_states = plugin.cpu_ram_efficient_loading = False
        with patch_environment(FSDP_CPU_RAM_EFFICIENT_LOADING="false"):
            upstream_post_init(plugin)

    def prepare_model(accelerator: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        plugin = getattr(accelerator.state, "fsdp_plugin", None)
        is_wrapped = any(isinstance(module, FullyShardedDataParallel) for module in model.modules())
        if not is_wrapped and getattr(plugin, "broadcast_first", False):
            for tensor in (*model.parameters(), *model.buffers()):
                dist.broadcast(tensor.detach(), 0)
        return upstream_prepare(accelerator, model, *args, **kwargs)

    PLUGIN_POST_INIT.set(post_init)
    PREPARE_MODEL.set(prepare_model)


def _is_on(setting: object, variable: str) -> bool:
    """Return a setting of the plugin as a boolean. If it is `None`, the environment variable decides."""
    if setting is None:
        setting = os.environ.get(variable)
    return bool(setting and str_to_bool(str(setting)))


def _patch_fsdp1() -> None:
    upstream_unflatten = UNFLATTEN_STATES.get()

    def unflatten_states(*args: Any) -> Any:
        return upstream_unflatten(*args[:-1], False)  # The last argument is `cpu_offload`.

    UNFLATTEN_STATES.set(unflatten_states)
    TO_CPU.set(lambda handle: contextlib.nullcontext())
    DEVICE_COUNT.set(lambda: int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def _patch_fsdp2() -> None:
    DEFAULT_MESH.set(lambda *_, **__: init_device_mesh("cpu", (dist.get_world_size(),)))
    stream_class = STREAM.get()
    for name in ("record_event", "wait_event"):
        if name not in vars(stream_class):
            setattr(stream_class, name, lambda *_: torch.cpu.Event())
    if DIVIDE_FACTORS.is_needed():
        _divide_gradients_as_for_fp16()
    if COPY_OUT.is_needed():
        _keep_version_counters()


def _divide_gradients_as_for_fp16() -> None:
    upstream_factors = DIVIDE_FACTORS.get()

    def factors(*args: Any) -> Any:
        return upstream_factors(*args[:2], torch.float16, *args[3:])  # The third argument is `reduce_dtype`.

    DIVIDE_FACTORS.set(factors)


def _keep_version_counters() -> None:
    upstream_copy_out = COPY_OUT.get()

    def copy_out(result: Any, params: list[Any], *others: Any) -> None:
        with contextlib.ExitStack() as counters:
            for param in params:
                for output in param.all_gather_outputs:
                    counters.enter_context(torch.autograd._unsafe_preserve_version_counter(output))
            upstream_copy_out(result, params, *others)

    COPY_OUT.set(copy_out)
