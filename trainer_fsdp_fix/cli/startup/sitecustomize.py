"""Calls `install` at the start of each child Python process that has inherited `--fsdp_safe`.

Any interpreter may import this, also an old one or one without the package, so it needs the standard library only.
"""

import contextlib
import importlib
import importlib.machinery
import os
import sys
from typing import Any

_VARIABLE = "PYTHON_FSDP_SAFE_REQUEST"


class _RefusesToTrain:
    """An import hook that replaces `Trainer.train` with an exit. A process that does not train is unaffected."""

    def __init__(self, message: str) -> None:
        self._message = message

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == "transformers.trainer" else None
        if spec is None:
            return None
        upstream_exec = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            upstream_exec(module)
            module.Trainer.train = lambda *_, **__: sys.exit(f"trainer_fsdp_fix: {self._message}")

        spec.loader.exec_module = exec_module
        return spec


def _follow_the_flag(request: str) -> None:
    """Call `install`. If that fails, make `Trainer.train` exit, since Python only prints an exception from here."""
    try:
        from trainer_fsdp_fix.hf.install import install

        install()
    except ValueError as error:
        sys.meta_path.insert(0, _RefusesToTrain(str(error)))
    except Exception as error:
        if request.startswith("on."):
            message = (
                f"--fsdp_safe is on, but {sys.executable} cannot import the package ({error}), so its checkpoints "
                "would not be safe. Install trainer_fsdp_fix into that environment."
            )
            sys.meta_path.insert(0, _RefusesToTrain(message))


def _start() -> None:
    here, this = os.path.dirname(os.path.realpath(__file__)), sys.modules.pop(__name__)
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]
    try:
        with contextlib.suppress(ModuleNotFoundError):  # Run any other `sitecustomize` that this one shadows.
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)
        if _VARIABLE in os.environ:
            _follow_the_flag(os.environ[_VARIABLE])


if __name__ == "sitecustomize":
    _start()
