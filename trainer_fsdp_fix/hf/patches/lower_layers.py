"""The changes that the layers below `hf` make. They cannot import this package, so they are only listed here."""

from trainer_fsdp_fix.hf.patches.declaration import Lifetime, SideEffect

EXIT_HOOK = SideEffect(
    "An `atexit` hook",
    reason="Closes the package's gloo connections. A gloo thread that outlives the interpreter aborts the process.",
    lifetime=Lifetime.PROCESS,
)
FORK_HOOKS = SideEffect(
    "`os.register_at_fork` hooks",
    reason="Make a forked child forget its parent's connections and background saves, whose threads it lacks.",
    lifetime=Lifetime.PROCESS,
)
COPYREG = SideEffect(
    "A `copyreg` entry",
    reason="Lets ranks send each other the placeholders for classes that another program's pickle names. It "
    "applies to a class of this package only.",
    lifetime=Lifetime.PROCESS,
)
GLOO_INTERFACE = SideEffect(
    "`GLOO_SOCKET_IFNAME`",
    reason="If it is unset, the interface in `NCCL_SOCKET_IFNAME` or else one that reaches the other nodes, while the "
    "package connects its ranks. On many clusters gloo would listen on a loopback address.",
    lifetime=Lifetime.BLOCK,
)
SAFE_GLOBALS = SideEffect(
    "torch's list of safe globals",
    reason="Gains the classes of plain data in a checkpoint while `torch.load` reads it with `weights_only=True`.",
    lifetime=Lifetime.BLOCK,
)
REDIRECTED_CALLS = SideEffect(
    "`forward`, `generate` and the forward hooks of the model and its wrappers",
    reason="Inside `sharded_inference`, calls go to an unwrapped copy and bypass the backend's hooks.",
    lifetime=Lifetime.BLOCK,
)
TIED_SHARDS = SideEffect(
    "`_sharded_param_data` of FSDP2's parameters",
    reason="Weights that were tied after sharding are made to gather from the same memory. Otherwise one of them "
    "would go on using a copy that is never trained.",
    lifetime=Lifetime.OBJECT,
)
GATHER_STATE = SideEffect(
    "FSDP's record of what it has gathered",
    reason="FSDP1's `_prefetched` is cleared when a unit is resharded. FSDP2's gather buffers are dropped after the "
    "layout check, so that the script can still change types and devices.",
    lifetime=Lifetime.OBJECT,
)
