"""`verify`: reads every byte of some checkpoints."""

from pathlib import Path

import click

from trainer_fsdp_fix.cli.output import folders_argument, json_option, plain_errors, print_json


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
    from trainer_fsdp_fix.cli.output import exit_status
    from trainer_fsdp_fix.tools import inspection
    from trainer_fsdp_fix.tools.config_shapes import examine

    results, with_problems = [], []
    with plain_errors():
        for name, sources in inspection.discover(folders).items():
            for source in sources if accept_edits else ():
                for path in amendment.accept_edits(source):
                    click.echo(f"Accepted the change to {source / path}.", err=True)
            found = examine(name, sources, checksums=True)
            problems = [*found.problems, *(inspection.non_finite(found) if found.checkpoint else ())]
            results.append({"checkpoint": name, "good": not problems, "problems": problems})
            if problems:
                with_problems.append(found)
            if not as_json:
                limit = "" if found.kind == "fsdp_safe" else " (only its torch.save files have checksums)"
                verdict = "newer format" if found.is_newer else "damaged" if problems else f"good{limit}"
                click.echo(f"{name}: {verdict}" + "".join(f"\n  - {problem}" for problem in problems))
    if as_json:
        print_json(results)
    context.exit(exit_status(with_problems))
