"""The private attributes of other libraries that the package reads, calls or overrides without patching them."""

from trainer_fsdp_fix.hf.patches.declaration import UpstreamAttribute, Versions

_TRANSFORMERS_4 = Versions("transformers", before="5.dev0")
_TRANSFORMERS_5 = Versions("transformers", since="5.dev0")
_FSDP1 = "torch.distributed.fsdp._flat_param"
_FSDP2 = "torch.distributed.fsdp._fully_shard"


def _each(
    prefix: str, names: str, reason: str, *, versions: Versions | None = None, per_instance: bool = False
) -> list[UpstreamAttribute]:
    """Declare `prefix + name` for each of `names`, which are separated by spaces."""
    return [
        UpstreamAttribute(prefix + name, reason=reason, versions=versions, per_instance=per_instance)
        for name in names.split()
    ]


TRANSFORMERS = [
    *_each(
        "transformers:Trainer.",
        "_get_output_dir _push_from_checkpoint _save _save_checkpoint _save_optimizer_and_scheduler _save_rng_state "
        "_save_scaler",
        "Overridden to save a checkpoint.",
    ),
    *_each(
        "transformers:Trainer.",
        "_finish_current_push",
        "Overridden to wait for a push that follows a background save, too.",
    ),
    *_each(
        "transformers:Trainer.",
        "_load_best_model _load_callback_state _load_from_checkpoint _load_optimizer_and_scheduler _load_rng_state "
        "_load_scaler",
        "Overridden to load one.",
    ),
    *_each(
        "transformers:Trainer.",
        "_determine_best_metric _evaluate _inner_training_loop _maybe_log_save_evaluate get_batch_samples",
        "Overridden to follow the training loop, and to make all ranks decide alike.",
    ),
    *_each(
        "transformers:Trainer.",
        "_train_batch_size",
        "The batch size after `auto_find_batch_size` has lowered it.",
        per_instance=True,
    ),
    *_each(
        "transformers:PreTrainedModel.",
        "_init_weights _keys_to_ignore_on_load_missing _keys_to_ignore_on_load_unexpected _keys_to_ignore_on_save",
        "Treat missing, unexpected and unsaved weights as `from_pretrained` and `save_pretrained` do.",
    ),
    *_each("transformers:PreTrainedModel.", "_no_split_modules", "The classes of the layers to shard."),
    *_each(
        "transformers.core_model_loading:",
        "WeightConverter WeightRenaming dot_natural_key rename_source_key revert_weight_conversion",
        "Convert between the names and layouts on the Hub and those of the live model.",
        versions=_TRANSFORMERS_5,
    ),
    *_each(
        "transformers.conversion_mapping:",
        "get_model_conversion_mapping",
        "A model's rules for that conversion.",
        versions=_TRANSFORMERS_5,
    ),
    *_each(
        "transformers:PreTrainedModel.",
        "_checkpoint_conversion_mapping _fix_state_dict_key_on_load",
        "Convert between the names on the Hub and those of the live model.",
        versions=_TRANSFORMERS_4,
    ),
    *_each(
        "transformers.modeling_utils:",
        "VLMS _get_tied_weight_keys",
        "Which models `save_pretrained` renames, and which tied weights it leaves out.",
        versions=_TRANSFORMERS_4,
    ),
]

_INTEGRATIONS = "transformers.integrations.integration_utils:"

TRACKERS = [
    *_each(
        _INTEGRATIONS,
        "ClearMLCallback._log_model DVCLiveCallback._log_model MLflowCallback._log_artifacts "
        "NeptuneCallback._log_checkpoints WandbCallback._log_model",
        "Whether the tracker uploads checkpoints. If this has gone, saves block.",
        per_instance=True,
    ),
    *_each(_INTEGRATIONS, "MLflowCallback._ml_flow", "Leads to the active run.", per_instance=True),
    *_each(_INTEGRATIONS, "WandbCallback._wandb", "Leads to the run's summary at the saved step.", per_instance=True),
]

ACCELERATE = [
    *_each("accelerate.state:AcceleratorState.", "_shared_state", "Whether an `Accelerator` exists already."),
    *_each("accelerate.state:PartialState.", "_shared_state", "Where accelerate keeps the distributed type."),
    *_each(
        "accelerate:Accelerator.",
        "_custom_objects _dataloaders _load_model_state_pre_hook _models _optimizers _save_model_state_pre_hook "
        "_schedulers",
        "What a custom loop has prepared or registered, and so what `save_state` must save.",
        per_instance=True,
    ),
]

TORCH = [
    *_each("torch:Tensor.", "_version", "Tells whether the optimizer's state has been changed since a step ended."),
    *_each(
        "torch.nn:Module.",
        "_forward_hooks _forward_pre_hooks _load_state_dict_post_hooks",
        "Where a backend's hooks are, which an unwrapped copy or a released model must not have.",
        per_instance=True,
    ),
    *_each(
        "torch.utils.data:DataLoader.",
        "_iterator",
        "Holds persistent workers, which a resume restarts.",
        per_instance=True,
    ),
    *_each(
        "torch.distributed.distributed_c10d:", "_get_default_store", "Where the ranks meet to open a gloo connection."
    ),
    *_each(
        f"{_FSDP1}:FlatParamHandle.",
        "needs_unshard post_reshard reshard _use_sharded_views _writeback_orig_params",
        "Bring FSDP1's flat parameters back to their sharded, up-to-date form.",
    ),
    *_each(
        f"{_FSDP1}:FlatParameter.",
        "_contiguities _local_shard _param_infos _params _shapes _shard_param_infos _shared_param_infos _strides "
        "_unpadded_unsharded_size",
        "Which part of which weight lies where in an FSDP1 shard.",
        per_instance=True,
    ),
    *_each(
        "torch.distributed.fsdp:FullyShardedDataParallel.",
        "_handle _ignored_modules _use_orig_params",
        "What an FSDP1 unit manages, and how.",
        per_instance=True,
    ),
    *_each("torch.distributed.fsdp:FSDPModule.", "_get_fsdp_state", "Leads to an FSDP2 unit's parameters and policy."),
    *_each(f"{_FSDP2}._fsdp_param:FSDPParam.", "reset_sharded_param", "Makes FSDP2 notice a replaced parameter."),
    *_each(
        f"{_FSDP2}._fsdp_param:FSDPParam.",
        "_module_info _sharded_param_data all_gather_outputs",
        "The module that an FSDP2 parameter belongs to, and its memory.",
        per_instance=True,
    ),
    *_each("torch.distributed.tensor:DTensor.", "_local_tensor", "This rank's shard.", per_instance=True),
    *_each(
        "torch.distributed.tensor.placement_types:",
        "_StridedShard",
        "The placement of a packed weight, and of one that FSDP and tensor parallelism cut along the same dimension.",
    ),
]
