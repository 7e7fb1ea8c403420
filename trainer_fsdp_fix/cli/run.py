"""`run`: runs an unedited training script so that it accepts `--fsdp_safe`."""

import importlib.util
import os
import runpy
import sys

import click

from trainer_fsdp_fix.cli.output import MisuseError


@click.command(context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as for python -m.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def run(context: click.Context, is_module: bool, script: str, arguments: tuple[str, ...]) -> None:
    """Run a training script in which --fsdp_safe works.

    \b
    torchrun --nproc-per-node 4 -m trainer_fsdp_fix run train.py ... --fsdp_safe
    """
    from trainer_fsdp_fix.hf.install import install

    if local_rank_flag := context.obj:
        arguments = (local_rank_flag, *arguments)
    # The script finds both as `python SCRIPT` or `python -m SCRIPT` would have set them.
    sys.argv = [script, *arguments]
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(script))
    try:
        install()
    except ValueError as error:
        raise MisuseError(str(error)) from error
    if script.startswith("-"):
        raise MisuseError(f"{script} stands before the script. Put the script first, and all flags after it.")
    if is_module:
        if importlib.util.find_spec(script.partition(".")[0]) is None:
            raise MisuseError(f"there is no module {script}.")
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        if not os.path.exists(script):
            raise MisuseError(f"there is no script {script}.")
        runpy.run_path(script, run_name="__main__")
