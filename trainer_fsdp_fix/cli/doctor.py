"""`doctor`: reports whether this cluster can train and save."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from trainer_fsdp_fix import urls
from trainer_fsdp_fix.cli.output import ExitStatus, echo, json_option, plain_errors, print_json, print_table

if TYPE_CHECKING:
    from trainer_fsdp_fix.tools.diagnostics import Diagnosis


def _location(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    if value is None or value.strip().lower() in ("", "none", "null"):  # As for the setting.
        return None
    try:
        return urls.location_of(value)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@click.command()
@click.argument("output_dir", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--remote",
    metavar="URL",
    envvar="FSDP_SAFE_REMOTE",
    show_envvar=True,
    callback=_location,
    help="A bucket or folder that every rank tries to write, read and delete in.",
)
@click.option("--timeout", type=click.FloatRange(1), default=120, show_default=True, help="Seconds to wait for a rank.")
@json_option
@click.pass_context
def doctor(context: click.Context, output_dir: Path, remote: str | None, timeout: float, as_json: bool) -> None:
    """Check versions, GPUs, collectives, disks and FSDP. Run it alone, or under the launcher that you train with."""
    if urls.is_url(output_dir):
        raise click.UsageError("OUTPUT_DIR is a URL, and must be a folder. Give the URL as --remote.")
    from trainer_fsdp_fix.tools.diagnostics import diagnose

    with plain_errors():
        diagnosis = diagnose(output_dir.expanduser(), timeout, remote)
    if diagnosis.is_main_rank:
        _print(diagnosis, as_json=as_json)
    context.exit(ExitStatus.FAILED if diagnosis.failed_checks else ExitStatus.GOOD)


def _print(diagnosis: "Diagnosis", *, as_json: bool) -> None:
    verdict = f"not ready: see {', '.join(diagnosis.failed_checks)}" if diagnosis.failed_checks else "ready"
    if as_json:
        print_json({"findings": [finding._asdict() for finding in diagnosis.findings], "verdict": verdict})
        return
    rows = []
    for finding in diagnosis.findings:
        first, *others = finding.result.split("\n")
        rows.append((finding.check, "ok" if finding.ok else "FAILED", first))
        rows += [("", "", line) for line in others]
    print_table(("check", "", "result"), rows)
    echo(f"Verdict: {verdict}")
