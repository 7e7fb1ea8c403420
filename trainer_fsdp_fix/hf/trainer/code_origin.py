"""Tells the code of known libraries from the script's own, which may do anything."""

import functools
import inspect
import sys
from collections.abc import Iterable, Iterator

_LIBRARIES = {"accelerate", "deepspeed", "kernels", "peft", "torch", "trainer_fsdp_fix", "transformers"}
_LIBRARIES |= {"typing_extensions", *sys.stdlib_module_names}


def is_library_code(code: Iterable[object]) -> bool:
    """Return whether these functions, classes and callable objects, and all that they wrap, are of known libraries."""
    return all(module.partition(".")[0] in _LIBRARIES for one in code for module in _modules_of(one))


def _modules_of(code: object) -> Iterator[str]:
    while code is not None:
        if isinstance(code, functools.partial):
            code = code.func
        elif inspect.ismethod(code):
            code = code.__func__
        else:
            if inspect.isfunction(code):  # `functools.wraps` gives a wrapper the `__module__` of what it wraps.
                yield code.__globals__.get("__name__", "")
            else:
                yield (code if inspect.isclass(code) else type(code)).__module__
            code = getattr(code, "__wrapped__", None)
