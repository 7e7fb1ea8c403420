"""The entry point."""

import sys

import click

from trainer_fsdp_fix import __version__
from trainer_fsdp_fix.cli import doctor, export, inspect, plan, run, verify


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def commands() -> None:
    """Whole, exact and portable checkpoints for Hugging Face Trainer under FSDP.

    Exit status: 0 for good, 1 for damaged, 2 for misuse.
    """


for _command in (run.run, inspect.inspect, verify.verify, export.export, plan.plan, doctor.doctor):
    commands.add_command(_command)


def main() -> None:
    words = sys.argv[1:]
    # The deepspeed launcher puts this ahead of the subcommand.
    local_rank = words.pop(0) if words and words[0].startswith(("--local_rank=", "--local-rank=")) else None
    commands.main(words, prog_name="trainer-fsdp-fix", obj=local_rank)
