"""Refuses, at the start, a stack whose private parts are not where this package needs them."""

import functools
import importlib
import importlib.metadata
import operator

from packaging.specifiers import SpecifierSet

from trainer_fsdp_fix.errors import UnsupportedSetupError

SUPPORTED = {"torch": ">=2.6", "transformers": ">=4.57,<6", "accelerate": ">=1.10.1"}

# Parts that can be looked for without a live model. The tests on real ranks pin the others.
PRIVATE_PARTS = {
    "transformers": [
        f"Trainer.{name}"
        for name in (
            *("_determine_best_metric", "_evaluate", "_get_output_dir", "_inner_training_loop", "_load_best_model"),
            *("_load_callback_state", "_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_rng_state"),
            *("_load_scaler", "_maybe_log_save_evaluate", "_push_from_checkpoint", "_save", "_save_checkpoint"),
            *("_save_optimizer_and_scheduler", "_save_rng_state", "_save_scaler", "get_batch_samples"),
        )
    ],
    "transformers.trainer": ["deepspeed_load_checkpoint"],
    "accelerate.state": ["AcceleratorState._shared_state", "PartialState._shared_state"],
    "torch.distributed.distributed_c10d": ["_get_default_store"],
    "torch.distributed.fsdp": ["FSDPModule._get_fsdp_state"],
    "torch.distributed.fsdp._flat_param": [
        f"FlatParamHandle.{name}"
        for name in ("needs_unshard", "reshard", "post_reshard", "_writeback_orig_params", "_use_sharded_views")
    ],
    "torch.distributed.fsdp._fully_shard._fsdp_param": ["FSDPParam.reset_sharded_param"],
}


@functools.cache
def check() -> None:
    for name, wanted in SUPPORTED.items():
        if not SpecifierSet(wanted).contains(found := importlib.metadata.version(name), prereleases=True):
            raise UnsupportedSetupError(f"{name} {found} is not supported. Run: pip install '{name}{wanted}'")
    for module, parts in PRIVATE_PARTS.items():
        for part in parts:
            try:
                operator.attrgetter(part)(importlib.import_module(module))
            except (ImportError, AttributeError) as error:
                package = module.partition(".")[0]
                raise UnsupportedSetupError(
                    f"{package} {importlib.metadata.version(package)} no longer has {module}.{part}, which checkpoints "
                    f"rely on. Upgrade trainer_fsdp_fix, or install an earlier {package}."
                ) from error
