"""Reads the source of a script's overrides of `Trainer`'s methods, to tell what they can do before they have run."""

import ast
import inspect
import textwrap
from typing import Any

from transformers import Trainer

# The last parts of the names of calls that neither read a folder nor keep their arguments.
_HARMLESS_CALLS = frozenset(
    {
        *("super", "_save", "save_pretrained", "save_file", "unwrap_model", "state_dict", "get_state_dict"),
        *("makedirs", "mkdir", "Path", "join", "fspath", "write", "write_text", "write_bytes", "dump", "dumps"),
        *("print", "debug", "info", "warning", "warning_once", "info_rank0", "is_world_process_zero"),
        *("isinstance", "hasattr", "getattr", "str", "len", "dict", "is_peft_available", "is_available"),
        *("items", "keys", "values", "detach", "cpu", "collect", "empty_cache"),
    }
)


def only_writes(user_class: type, method: str) -> bool:
    """Return whether each override of a method is known to do nothing but log, write files and set constants.

    Such a method reads nothing from the folder, so the weights can be written after it. It can also run twice.
    """
    sources = map(_parse, _overrides_of(user_class, method))
    return all(source and not _does_more_than_write(source) for source in sources)


def calls_super(user_class: type, method: str) -> bool:
    """Return whether each override of a method names that method, as a call of `super()` does."""
    return all(_mentions(function, method) for function in _overrides_of(user_class, method))


def may_read(user_class: type, method: str, attribute: str | None = None) -> bool:
    """Return whether some override of a loader uses its first argument, or an `attribute` that names the checkpoint."""
    for source in map(_parse, _overrides_of(user_class, method)):
        if source is None:
            return True
        parameters = [*source.args.posonlyargs, *source.args.args, source.args.vararg]
        wanted = {attribute, *(parameter.arg for parameter in parameters[1:2] if parameter)}
        if wanted & _names_in(source):
            return True
    return False


def _overrides_of(user_class: type, method: str) -> list[Any]:
    return [vars(kind)[method] for kind in user_class.__mro__ if kind is not Trainer and method in vars(kind)]


def _parse(function: Any) -> ast.FunctionDef | None:
    """Return a function's definition, or `None` if it has no source. Of a decorated one, it is the decorator's."""
    try:
        (source,) = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body
    except (AttributeError, OSError, SyntaxError, ValueError):
        return None
    return source if isinstance(source, ast.FunctionDef) else None


def _mentions(function: Any, name: str) -> bool:
    return name in getattr(getattr(inspect.unwrap(function), "__code__", None), "co_names", ())


def _names_in(source: ast.AST) -> set[str]:
    return {_last_name(node) for node in ast.walk(source) if isinstance(node, ast.Name | ast.Attribute)}


def _last_name(node: ast.AST) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _does_more_than_write(source: ast.FunctionDef) -> bool:
    for node in (node for statement in source.body for node in ast.walk(statement)):
        if isinstance(node, ast.Global | ast.Nonlocal):
            return True
        if isinstance(node, ast.Call) and not _is_harmless(node):
            return True
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and not isinstance(node.value, ast.Constant):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            if not all(isinstance(target, ast.Name) for target in targets):
                return True
    return False


def _is_harmless(call: ast.Call) -> bool:
    if _last_name(call.func) == "open":
        modes = [*call.args, *(keyword.value for keyword in call.keywords)]
        return any(isinstance(mode, ast.Constant) and mode.value in ("w", "wb") for mode in modes)
    return _last_name(call.func) in _HARMLESS_CALLS or ast.unparse(call.func) == "torch.save"
