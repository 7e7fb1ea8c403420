"""Keeps the module paths of earlier releases working, for pickles that name them and scripts that import from them."""

import importlib
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

MOVED = {
    "backends.cpu": {"enable_cpu_sharding": "hf.patches.cpu_sharding:enable_cpu_sharding"},
    "bundled": {"bundled_config": "config:bundled_config"},
    "hf.callback": {"FSDPSafeCallback": "hf.trainer.callback:FSDPSafeCallback"},
    "hf.copying": {"sharded_copy": "hf.inference.sharded_copy:sharded_copy"},
    "hf.flag": {"install": "hf.install:install"},
    "hf.layers": {"_blank": "hf.trainer.overrides:_blank"},
    "hf.loops": {"load_state": "hf.accelerate.state:load_state", "save_state": "hf.accelerate.state:save_state"},
    "hf.pretrained": {
        "LoadReport": "hf.weights.load_pretrained:LoadReport",
        "load_pretrained": "hf.weights.load_pretrained:load_pretrained",
    },
    "hf.run": {"Run": "hf.trainer.adapter:attach_adapter"},
    "hf.signals": {"SaveOnSignalCallback": "hf.trainer.signals:SaveOnSignalCallback"},
}
"""For each module that is gone, where its public or pickled names are now."""


class _MovedModule(ModuleType):
    """Stands in for a module, and imports a name's new home only when the name is asked for."""

    def __init__(self, name: str, homes: Mapping[str, str]) -> None:
        super().__init__(name)
        self._homes = homes

    def __getattr__(self, name: str) -> Any:
        if name not in self._homes:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module, _, attribute = self._homes[name].partition(":")
        return getattr(importlib.import_module(f"{__package__}.{module}"), attribute)


def register() -> None:
    """Make the old modules importable."""
    for name, homes in MOVED.items():
        module = sys.modules[f"{__package__}.{name}"] = _MovedModule(f"{__package__}.{name}", homes)
        parent, _, child = module.__name__.rpartition(".")
        setattr(importlib.import_module(parent), child, module)
