"""Finds the files of an adapter's base model, and builds the model that was trained, on the meta device."""

import copy
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig

from trainer_fsdp_fix.backends.replicated import ReplicatedBackend
from trainer_fsdp_fix.checkpoint.load.file_sets import FolderFileSet
from trainer_fsdp_fix.checkpoint.load.reader import Reader
from trainer_fsdp_fix.checkpoint.load.source import CheckpointFiles
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError, NoCheckpointError
from trainer_fsdp_fix.formats.external import detect
from trainer_fsdp_fix.formats.external.base import StoredWeights
from trainer_fsdp_fix.formats.filenames import ADAPTER_CONFIG, CONFIG, MODEL_ENTRY_FILES
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor
from trainer_fsdp_fix.hf.weights.download import download_weights
from trainer_fsdp_fix.hf.weights.hub_files import ModelFilesCache
from trainer_fsdp_fix.hf.weights.key_mapping import match
from trainer_fsdp_fix.hf.weights.live_model import LiveModel
from trainer_fsdp_fix.tools.export_model import metadata_folder, untie_as_stored
from trainer_fsdp_fix.tools.merge_lora.adapter import KEEP_THE_ADAPTER, Adapter

_AUTO_CLASS_FOR_TASK = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
# The parts of a name that lead through one of PEFT's wrappers to the module that it wraps.
_WRAPPED = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
# Goes before the names of the base's files, so that one `Reader` can tell them from the checkpoint's.
_FILE_PREFIX = "base:"


@dataclass(frozen=True)
class Base:
    """The files of a base model."""

    name: str
    folder: Path
    weights: StoredWeights
    reader: Reader
    """Reads `weights`, and also the checkpoint's tensors."""


def open_base(name: str | None, adapter: Adapter, checkpoint: CheckpointFiles) -> Base:
    """Locate the weights of the folder or Hub model `name`, or else of the one that the adapter names.

    Raises:
        NoCheckpointError: If there is no such model.
    """
    revision = None
    if name is None:
        name, revision = adapter.settings.get("base_model_name_or_path"), adapter.settings.get("revision")
    if not name:
        raise NoCheckpointError(f"{ADAPTER_CONFIG} names no base model. Give --base its folder or its name on the Hub.")
    folder = Path(name).expanduser()
    if not folder.is_dir():
        try:
            commit = download_weights(name, revision).name
        except NoCheckpointError as error:
            raise NoCheckpointError(
                f"cannot get the base model {name}: {str(error).rstrip('.')}. Give --base its folder or its Hub name."
            ) from error
        folder = metadata_folder(name, commit)
    file_set = FolderFileSet([folder])
    entry_file = next((file for file in MODEL_ENTRY_FILES if file in file_set.sizes), None)
    if entry_file is None or CONFIG not in file_set.sizes:
        raise NoCheckpointError(f"the base {name} lacks weights or a {CONFIG}. Give --base a whole model.")
    weights = detect.read_public(file_set, entry_file)
    weights = replace(weights, tensors={key: _with_file_prefix(tensor) for key, tensor in weights.tensors.items()})
    paths = {**checkpoint.paths, **{_FILE_PREFIX + file: path for file, path in file_set.paths.items()}}
    files = replace(checkpoint, paths=paths, locations={file: [0] for file in paths})
    return Base(name, folder, weights, Reader(files, quiet=True))


def trained_model(config_folder: Path, adapter: Adapter, base: Base) -> Any:
    """Build the model that the adapter was put on, with the run's head and vocabulary and without data.

    Raises:
        CheckpointError: If the model is quantised, or transformers cannot build it.
    """
    try:
        config = AutoConfig.from_pretrained(config_folder, trust_remote_code=False, attn_implementation="eager")
    except Exception as error:  # A config's class may raise anything.
        raise CheckpointError(
            f"transformers cannot read the config of {base.name}, and remote code is never run: {_first_line(error)} "
            f"{KEEP_THE_ADAPTER}"
        ) from error
    if getattr(config, "quantization_config", None):
        raise CheckpointError(
            f"the base {base.name} is quantised, so its weights cannot take the adapter's changes. "
            "Give --base a dequantised copy of it."
        )
    model = _first_class_that_fits(config, adapter, base)
    shapes = {_WRAPPED.sub("", name): tensor.spec.shape for name, tensor in adapter.tensors.items()}
    embeddings = _embedding_names(model)
    for name, param in model.state_dict().items():
        shape = shapes.get(name, param.shape)
        if len(shape) != 2 or shape == param.shape or shape[1:] != param.shape[1:]:
            continue
        if name in embeddings:
            with torch.device("meta"):
                model.resize_token_embeddings(shape[0], mean_resizing=False)
        elif len(param) == model.config.num_labels:
            model.config.num_labels = shape[0]
    return rebuilt(model)


def rebuilt(model: Any, config: Any = None) -> Any:
    """Return a new meta model of the same class, as `from_pretrained` builds it from `config` or the model's own."""
    with torch.device("meta"):
        return type(model)(copy.deepcopy(config or model.config))


def weights_for(model: Any, base: Base) -> dict[str, StoredTensor]:
    """Return the base's tensor for each name in `model` that it has one for, and tie `model` as loading them would."""
    untie_as_stored(model, base.weights, base.reader)
    live = LiveModel(ReplicatedBackend(model))
    matched = match(base.weights, live, ModelFilesCache().of(live, Ranks(), hub=True)).tensors
    return {name: matched[weight.name] for weight in live.weights if weight.name in matched for name in weight.names}


def _with_file_prefix(tensor: StoredTensor) -> StoredTensor:
    return tensor._replace(extents=tuple(extent._replace(file=_FILE_PREFIX + extent.file) for extent in tensor.extents))


def _first_class_that_fits(config: Any, adapter: Adapter, base: Base) -> Any:
    """Build the class that the adapter names, its task's or the base's: the first that has the adapted modules."""
    class_names = [
        (adapter.settings.get("auto_mapping") or {}).get("base_model_class"),
        _AUTO_CLASS_FOR_TASK.get(adapter.settings.get("task_type") or ""),
        *(config.architectures or ()),
    ]
    adapted = {_WRAPPED.sub("", name).partition(".lora_")[0] for name in adapter.tensors if ".lora_" in name}
    models, failures = [], []
    for class_name in filter(None, class_names):
        try:
            model_class = getattr(transformers, class_name.removeprefix("FSDP"))
            with torch.device("meta"):
                model = getattr(model_class, "from_config", model_class)(copy.deepcopy(config))
        except Exception as error:  # A model's constructor may raise anything.
            failures.append(f"{class_name}: {_first_line(error)}")
            continue
        if adapted <= dict(model.named_modules()).keys():
            return model
        models.append(model)
    if not models:
        cause = "; ".join(failures) or f"neither {CONFIG} nor {ADAPTER_CONFIG} names a class"
        raise CheckpointError(f"transformers cannot build {base.name} ({cause}). {KEEP_THE_ADAPTER}")
    return models[0]  # It will be refused, with the names of the tensors that it has no place for.


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _embedding_names(model: Any) -> set[str]:
    """Return the names of the matrices that have a row for each token."""
    try:
        embeddings = (model.get_input_embeddings(), model.get_output_embeddings())
    except NotImplementedError:  # It is no language model.
        return set()
    return {f"{path}.weight" for path, module in model.named_modules(remove_duplicate=False) if module in embeddings}
