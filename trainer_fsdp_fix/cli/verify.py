"""`verify`: reads every byte of some checkpoints, and reports the bad files and tensors."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from trainer_fsdp_fix.cli.output import exit_status, folders_argument, json_option, plain_errors, print_json, print_list

if TYPE_CHECKING:
    from trainer_fsdp_fix.tools.inspection import Found


@click.command()
@folders_argument
@click.option("--accept-edits", is_flag=True, help="First take configs and other small files as they are now.")
@json_option
@click.pass_context
def verify(context: click.Context, folders: tuple[Path, ...], accept_edits: bool, as_json: bool) -> None:
    """Check coverage, checksums and values, and name each bad file or tensor.

    FOLDERS are a checkpoint or an output folder, or one of those from each node.
    """
    from trainer_fsdp_fix.checkpoint.lifecycle import amendment
    from trainer_fsdp_fix.tools import inspection
    from trainer_fsdp_fix.tools.config_shapes import examine

    results, with_problems = [], []
    with plain_errors():
        for candidate in inspection.discover(folders):
            if accept_edits:
                for folder in candidate.folders:
                    for path in amendment.accept_edits(folder):
                        click.echo(f"Accepted the change to {folder / path}.", err=True)
            found = examine(candidate, checksums=True)
            problems = [*found.problems, *inspection.non_finite(found)]
            results.append({"checkpoint": found.name, "good": not problems, "problems": problems})
            if problems:
                with_problems.append(found)
            if not as_json:
                print_list(f"{found.name}: {_verdict(found, problems)}", problems)
    if as_json:
        print_json(results)
    context.exit(exit_status(with_problems))


def _verdict(found: "Found", problems: list[str]) -> str:
    if found.is_newer:
        return "newer format"
    if problems:
        return "damaged"
    return "good" if found.source and found.source.has_manifest else "good (only its torch.save files have checksums)"
