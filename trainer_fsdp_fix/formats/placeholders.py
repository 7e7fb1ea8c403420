"""Takes the tensors out of a Python object, so that they can be stored apart from it, and puts them back.

What remains has a placeholder for each: a meta tensor of the same type, shape and strides, whose attribute
`stored_as` holds the tensor's name and whether it was on a GPU. That attribute is part of the format.
"""

import io
import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from trainer_fsdp_fix.formats.safetensors_file import DTYPE_NAMES

_MARK = "stored_as"


def split(value: Any) -> tuple[Any, dict[str, torch.Tensor]]:
    """Return a copy of `value` with placeholders, and the tensors that they stand for, by name. It copies no tensor.

    Scalars stay in the copy, and so do tensors that are more than their values: sparse ones, or views of each other.
    """
    parts = _Parts(value)
    dense = [tensor for tensor in parts.tensors if _is_dense(tensor)]
    users = Counter(tensor.untyped_storage().data_ptr() for tensor in dense)
    taken = [tensor for tensor in dense if users[tensor.untyped_storage().data_ptr()] == 1]
    tensors, placeholders = {}, {}
    for number, tensor in enumerate(taken):
        placeholder = _empty_like(tensor, torch.device("meta"))
        setattr(placeholder, _MARK, (str(number), not tensor.is_cpu))
        tensors[str(number)], placeholders[id(tensor)] = tensor, placeholder
    return parts.rebuilt(placeholders), tensors


def join(value: Any, device: torch.device, fill: Callable[[dict[str, torch.Tensor]], None]) -> Any:
    """Return a copy of `value` with tensors in place of its placeholders. Those from a GPU are made on `device`.

    `fill` is called once, and has to write the values into these tensors, which it is given by name.
    """
    parts, tensors, replacements = _Parts(value), {}, {}
    for placeholder in parts.tensors:
        if mark := vars(placeholder).pop(_MARK, None):
            name, was_on_gpu = mark
            tensor = _empty_like(placeholder, device if was_on_gpu else torch.device("cpu"))
            tensors[name] = replacements[id(placeholder)] = tensor
    fill(tensors)
    return parts.rebuilt(replacements)


class _Parts:
    """A pickled object, and the plain tensors in it. They are found in any container, and in tensor subclasses."""

    def __init__(self, value: Any) -> None:
        self._buffer, self._kept = io.BytesIO(), dict[int, Any]()
        _Pickler(self._buffer, self._kept).dump(value)
        self.tensors: Sequence[torch.Tensor] = [one for one in self._kept.values() if type(one) is torch.Tensor]

    def rebuilt(self, replacements: dict[int, torch.Tensor]) -> Any:
        """Return a copy of the object. It shares the tensors that `replacements` does not have under their `id`."""
        self._buffer.seek(0)
        return _Unpickler(self._buffer, self._kept | replacements).load()


class _Pickler(pickle.Pickler):
    """Pickles by reference both tensors and objects with a `__setstate__`, which may not accept a placeholder."""

    def __init__(self, file: io.BytesIO, kept: dict[int, Any]) -> None:
        super().__init__(file)
        self._kept = kept

    def persistent_id(self, value: object) -> int | None:
        is_wrapper = isinstance(value, torch.Tensor) and hasattr(value, "__tensor_flatten__")
        if is_wrapper or not hasattr(type(value), "__setstate__"):  # Every tensor has that method.
            return None
        self._kept[id(value)] = value
        return id(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, kept: dict[int, Any]) -> None:
        super().__init__(file)
        self._kept = kept

    def persistent_load(self, identity: int) -> Any:
        return self._kept[identity]


def _is_dense(tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta or tensor.requires_grad:
        return False
    return tensor.dtype in DTYPE_NAMES and tensor.ndim > 0 and tensor.numel() > 0 and all(tensor.stride())


def _empty_like(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return an empty tensor with the same attributes and strides. A kernel's rounding can depend on the strides."""
    empty = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    vars(empty).update(vars(tensor))
    return empty
