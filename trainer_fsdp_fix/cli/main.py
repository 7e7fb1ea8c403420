"""The entry point of the `trainer-fsdp-fix` command."""

import sys

import click

from trainer_fsdp_fix import __version__
from trainer_fsdp_fix.cli import copy, doctor, export, inspect, plan, prune, run, verify


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def commands() -> None:
    """Whole, exact and portable checkpoints for Hugging Face Trainer under FSDP.

    Exit status: 0 for good, 1 for damaged or unreadable, 2 for misuse.
    """


_COMMANDS = (run.run, inspect.inspect, verify.verify, export.export, copy.copy, prune.prune, plan.plan, doctor.doctor)
for _command in _COMMANDS:
    commands.add_command(_command)


def main() -> None:
    """Run the subcommand that `sys.argv` names, and exit with its status."""
    arguments = sys.argv[1:]
    # The deepspeed launcher puts this flag ahead of the subcommand. `run` hands it on to the script.
    local_rank_flag = None
    if arguments and arguments[0].startswith(("--local_rank=", "--local-rank=")):
        local_rank_flag = arguments.pop(0)
    commands.main(arguments, prog_name="trainer-fsdp-fix", obj=local_rank_flag)
