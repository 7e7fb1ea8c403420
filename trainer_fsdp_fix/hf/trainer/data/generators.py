"""The random generators that a data pipeline may draw from: the global ones, and those that its objects own."""

import contextlib
import random
from array import array
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from trainer_fsdp_fix.checkpoint.state.rng import is_generator
from trainer_fsdp_fix.hf.trainer.data.walk import Getter, package_of, walk

RandomStates = dict[str, Any]
"""States by the names of their generators. They are plain values, which `==` can compare."""

_GLOBAL = {"python": random, "numpy": np.random, "cpu": torch.default_generator}


class Generators:
    """Captures and restores the global generators, and those that are found in the objects that `roots` returns."""

    def __init__(self, roots: Callable[[], Mapping[str, Any]]) -> None:
        self._roots = roots
        self._owned: dict[str, Getter] = {}
        self._left_alone: set[str] = set()

    def search(self) -> None:
        """Look for generators again, since objects may make theirs at their first use."""
        self._owned = {}
        for found in walk(self._roots()):
            # `datasets` draws only from copies of its generators, so their states never change.
            if is_generator(found.value) and package_of(found.owner) != "datasets":
                self._owned[found.path] = found.get

    def capture(self) -> RandomStates:
        """Return the states of all the generators."""
        return {name: _state_of(generator) for name, generator in self._live().items()}

    def owned(self) -> RandomStates:
        """Return the states of the generators that objects own, which leaves out the global ones."""
        return {name: _state_of(generator) for name, generator in self._live().items() if name not in _GLOBAL}

    @contextlib.contextmanager
    def preserving_owned(self) -> Iterator[RandomStates]:
        """Undo a block's draws from the generators that objects own. Yields their states from before it."""
        before = self.owned()
        try:
            yield before
        finally:
            self.restore(before)

    def leave_alone(self, names: set[str]) -> None:
        """Make `restore` skip the generators with these names."""
        self._left_alone = names

    def restore(self, states: Mapping[str, Any]) -> None:
        """Set each generator that `states` has a state for."""
        for name, generator in self._live().items():
            if name in states and name not in self._left_alone:
                _set_state(generator, states[name])

    def _live(self) -> dict[str, Any]:
        return _GLOBAL | {name: one for name, get in self._owned.items() if is_generator(one := get())}


def changed(before: RandomStates, after: RandomStates) -> RandomStates:
    """Return the states in `after` that differ from those in `before`."""
    return {name: state for name, state in after.items() if before.get(name) != state}


def _state_of(generator: Any) -> Any:
    """Return a state with its long runs of numbers as bytes, which are quick to compare and to pickle."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return _packed(generator.bit_generator.state)
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return _packed(generator.get_state(legacy=False))
    version, words, gauss = generator.getstate()
    return version, array("I", words).tobytes(), gauss


def _set_state(generator: Any, state: Any) -> None:
    """Set a state from `_state_of`, or one in the generator's own format, as earlier releases saved it."""
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8) if type(state) is bytes else state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = _unpacked(state)
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        generator.set_state(_unpacked(state) if isinstance(state, dict) else state)
    else:
        version, words, gauss = state
        generator.setstate((version, tuple(array("I", words)), gauss))


def _packed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _packed(item) for key, item in value.items()}
    return (value.dtype.str, value.tobytes()) if isinstance(value, np.ndarray) else value


def _unpacked(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _unpacked(item) for key, item in value.items()}
    return np.frombuffer(value[1], value[0]).copy() if isinstance(value, tuple) else value
