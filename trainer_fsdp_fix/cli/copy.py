"""`copy`: copies a checkpoint between folders and stores, and checks it on the way."""

from typing import TYPE_CHECKING

import click

from trainer_fsdp_fix.cli.output import echo, json_option, plain_errors, print_json, warn
from trainer_fsdp_fix.cli.places import places_argument, to_target
from trainer_fsdp_fix.messages import listing, readable_size

if TYPE_CHECKING:
    from trainer_fsdp_fix.tools.discovery import Place


@click.command()
@places_argument("source")
@click.argument("target", callback=to_target)
@json_option
def copy(source: "tuple[Place, ...]", target: str, as_json: bool) -> None:
    """Copy a checkpoint between folders and stores, and check every byte. Nothing is overwritten.

    SOURCE is a checkpoint or a run's folder, from which the newest whole one is taken. It may be a URL (s3://, gs://
    or az://), or one folder from each node.

    TARGET is the copy's new folder or URL. If it is a run's folder or ends in a slash, the copy goes inside it.
    """
    from trainer_fsdp_fix.tools import copy as tool

    with plain_errors():
        report = tool.copy(source, target)
    warn(f"{problem} The older {report.checkpoint} is copied instead." for problem in report.skipped)
    if report.left_out:
        warn([f"Not in the manifest, and so not copied: {listing(report.left_out, 20)}."])
    if as_json:
        print_json(report._asdict())
        return
    size = readable_size(report.size)
    if report.copied:
        echo(f"Copied {report.source} ({size}) to {report.target}.")
    else:
        echo(f"{report.target} ({size}) is a whole copy of {report.source} already.")
    for note in report.notes:
        echo(f"Note: {note}")
