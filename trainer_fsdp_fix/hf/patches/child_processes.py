"""Passes the flag and its settings on to the Python processes that this one starts, such as a launcher's ranks."""

import base64
import json
import os
import secrets
import tempfile
from pathlib import Path

from trainer_fsdp_fix import flags
from trainer_fsdp_fix.hf.patches.declaration import Lifetime, SideEffect

# DeepSpeed's launcher takes the variables that begin with PYTHON to the other nodes, through a shell.
_VARIABLE = "PYTHON_FSDP_SAFE_REQUEST"
_STARTUP_FOLDER = str(Path(__file__).parents[2] / "cli" / "startup")

PYTHONPATH = SideEffect(
    f"`PYTHONPATH`, `{_VARIABLE}`",
    reason="With the flag on, and always under `run`: make child processes import a `sitecustomize` that calls "
    "`install()` with the same settings. It also imports any `sitecustomize` that it hides.",
    lifetime=Lifetime.PROCESS,
)


def pass_on() -> None:
    """Put the options given so far into the environment, with the module that makes a new interpreter read them."""
    request = flags.request()
    if request.report is None:
        receipt = os.path.join(tempfile.gettempdir(), f"fsdp-safe-{secrets.token_hex(8)}")
        request.report = flags.Report(os.getpid(), receipt)
    variables = {name: value for name, value in os.environ.items() if name.isupper() and flags.is_ours(name.lower())}
    parts = [variables, request.parsed, request.command_line, request.report]
    encoded = base64.b64encode(json.dumps(parts, default=str).encode()).decode()
    os.environ[_VARIABLE] = f"{'on' if flags.is_on() else 'off'}.{encoded}"
    entries = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP_FOLDER, *(one for one in entries if one != _STARTUP_FOLDER)])


def inherit() -> None:
    """Take over the options that a parent has passed on, unless this process has some of its own for them."""
    request = flags.request()
    if request.report or _VARIABLE not in os.environ:
        return
    variables, parsed, command_line, report = json.loads(base64.b64decode(os.environ[_VARIABLE].partition(".")[2]))
    for name, value in variables.items():
        os.environ.setdefault(name, value)
    request.parsed = parsed | request.parsed
    request.command_line = command_line | request.command_line
    request.report = flags.Report(*report)
