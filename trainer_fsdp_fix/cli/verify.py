"""`verify`: reads every byte of some checkpoints, and reports the bad files and tensors."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from trainer_fsdp_fix.cli.output import (
    MisuseError,
    echo,
    exit_status,
    json_option,
    plain_errors,
    print_json,
    print_list,
    warn,
)
from trainer_fsdp_fix.cli.places import places_argument

if TYPE_CHECKING:
    from trainer_fsdp_fix.tools.discovery import Place
    from trainer_fsdp_fix.tools.inspection import Found

_NO_EDITS_IN_A_REMOTE = (
    "--accept-edits does not change a checkpoint in a store or a remote. Make the edit in a copy of it, in a folder."
)


@click.command()
@places_argument()
@click.option("--accept-edits", is_flag=True, help="First take configs and other small files as they are now.")
@json_option
@click.pass_context
def verify(context: click.Context, folders: "tuple[Place, ...]", accept_edits: bool, as_json: bool) -> None:
    """Check coverage, checksums and values, and name each bad file or tensor.

    FOLDERS are a checkpoint or an output folder, one of those from each node, or the URL of one.
    """
    if accept_edits and not isinstance(folders[0], Path):
        raise MisuseError(_NO_EDITS_IN_A_REMOTE)

    from trainer_fsdp_fix.tools.config_shapes import examine
    from trainer_fsdp_fix.tools.discovery import Candidate, Discovery

    results, with_problems = [], []
    with plain_errors():
        discovery = Discovery(folders)
        warn(discovery.notes)
        for candidate in discovery.candidates.values():
            if accept_edits and isinstance(candidate, Candidate) and not candidate.is_unpublished:
                _accept_edits(candidate.folders)
            found = examine(candidate, checksums=True, values=True)
            if found is None:
                continue
            problems = [*found.problems, *found.not_finite]
            results.append({"checkpoint": found.name, "good": not problems, "state": found.state, "problems": problems})
            if problems:
                with_problems.append(found)
            if not as_json:
                print_list(f"{found.name}: {_verdict(found)}", problems)
    if as_json:
        print_json(results)
    context.exit(exit_status(with_problems))


def _accept_edits(folders: list[Path]) -> None:
    from trainer_fsdp_fix.checkpoint.catalog.remote_folders import is_upload
    from trainer_fsdp_fix.checkpoint.lifecycle import amendment

    if any(map(is_upload, folders)):  # Its receipt would go on saying that the files have been overwritten.
        raise MisuseError(_NO_EDITS_IN_A_REMOTE)
    for folder in folders:
        accepted, refused = amendment.accept_edits(folder)
        for path in accepted:
            echo(f"Accepted the change to {folder / path}.", err=True)
        for objection in refused:
            echo(f"Refused: {objection}", err=True)


def _verdict(found: "Found") -> str:
    if found.problems or found.source is None:
        return found.state
    if found.not_finite:
        return "not finite"
    if not found.source.has_manifest:
        return "good (only its torch.save files have checksums)"
    return "good (weights only)" if found.source.lost_optimizer else "good"
