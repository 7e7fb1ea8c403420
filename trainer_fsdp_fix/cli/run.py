"""`run`: runs an unedited training script or command so that it, and the processes it starts, accept `--fsdp_safe`."""

import importlib.util
import os
import re
import runpy
import shutil
import signal
import sys
from collections.abc import Sequence

import click

from trainer_fsdp_fix import flags
from trainer_fsdp_fix.cli.output import MisuseError
from trainer_fsdp_fix.messages import printable

# Ways to start a Python that does not read the PYTHONPATH through which the flag reaches it.
_IGNORES_PYTHONPATH = re.compile(
    r"\bpython[\d.]*(?: +-[bBdOPqsuv]+)* +-[bBdOPqsuv]*[EIS]"
    r"|\bPYTHONPATH=(?!\S*\$\{?PYTHONPATH)"
    r"|\bunset +PYTHONPATH|\benv +(?:-i\b|-u *PYTHONPATH)"
)
_REMEDY = "Remove that, or move `run` and the flag to the place where the training script itself is started."
_HEAD_SIZE = 1 << 16


@click.command(context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as for python -m.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def run(context: click.Context, is_module: bool, script: str, arguments: tuple[str, ...]) -> None:
    """Run a training script, or a command that starts one, in which --fsdp_safe works.

    \b
    torchrun --nproc-per-node 4 -m trainer_fsdp_fix run train.py ... --fsdp_safe
    trainer-fsdp-fix run axolotl train config.yaml --fsdp_safe
    """
    from trainer_fsdp_fix.hf.install import install_for_run

    if local_rank_flag := context.obj:
        arguments = (local_rank_flag, *arguments)
    sys.argv = [script, *arguments]
    try:
        install_for_run()
    except ValueError as error:
        raise MisuseError(str(error)) from error
    if script.startswith("-"):
        raise MisuseError(f"{script} stands before the script. Put the script first, and all flags after it.")
    # The script finds `sys.argv` and `sys.path` as `python SCRIPT` or `python -m SCRIPT` would have set them.
    if is_module:
        sys.path[0] = os.getcwd()
        if importlib.util.find_spec(script.partition(".")[0]) is None:
            raise MisuseError(f"there is no module {script}.")
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    elif _is_python_script(script):
        sys.path[0] = os.path.dirname(os.path.realpath(script))
        runpy.run_path(script, run_name="__main__")
    else:
        _become(sys.argv)


def _is_python_script(path: str) -> bool:
    if not os.path.isfile(path):
        return os.path.isfile(os.path.join(path, "__main__.py"))
    if path.endswith(".py"):
        return True
    first_line = _head_of(path).partition("\n")[0]
    if first_line.startswith("#!"):
        return "python" in first_line
    return not (path.endswith(".sh") or first_line.startswith("\x7fELF"))


def _become(words: Sequence[str]) -> None:
    """Replace this process with a command, which then gets its signals and gives its exit status."""
    path = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])  # This environment may be inactive.
    program = words[0] if os.path.isfile(words[0]) else shutil.which(words[0], path=path)
    if program is None:
        raise MisuseError(f"there is no script {words[0]}, and no command of that name.")
    if flags.is_on():
        _check_that_the_flag_arrives(program, words)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the command would inherit that.
    try:
        # Python finds its virtual environment by the path that it is called with.
        os.execv(program, [program, *words[1:]])
    except OSError as error:
        raise MisuseError(f"{program} cannot be run: {error.strerror}.") from error


def _check_that_the_flag_arrives(program: str, words: Sequence[str]) -> None:
    """Refuse a command that drops the flag. A shell script gets a warning, since the line may concern another step."""
    head = _head_of(program)
    shebang = head.partition("\n")[0] if head.startswith("#!") else ""
    if found := _IGNORES_PYTHONPATH.search(f"{shebang}\n{' '.join(words)}"):
        raise MisuseError(f"--fsdp_safe would not reach the training script, because of `{found[0]}`. {_REMEDY}")
    scripts = [word for word in words[1:] if word.endswith(".sh") and os.path.isfile(word)]
    if shebang and "python" not in shebang:
        scripts.append(program)
    for path in scripts:
        if found := _IGNORES_PYTHONPATH.search(_head_of(path)):
            warning = f"--fsdp_safe does not reach what {path} starts with `{found[0]}`. {_REMEDY}"
            click.echo(f"trainer_fsdp_fix: {printable(warning)}", err=True)


def _head_of(path: str) -> str:
    """Return the beginning of a file as text, or nothing if it cannot be read."""
    try:
        with open(path, encoding="latin-1") as file:
            return file.read(_HEAD_SIZE)
    except OSError:
        return ""
