"""`doctor`: whether this cluster can train and save."""

from pathlib import Path

import click

from trainer_fsdp_fix.cli.output import json_option, plain_errors, print_json, print_table


@click.command()
@click.argument("output_dir", type=click.Path(file_okay=False, path_type=Path))
@click.option("--timeout", type=click.FloatRange(1), default=120, show_default=True, help="Seconds to wait for a rank.")
@json_option
@click.pass_context
def doctor(context: click.Context, output_dir: Path, timeout: float, as_json: bool) -> None:
    """Check versions, GPUs, collectives, disks and FSDP. Run it alone, or under the launcher that you train with."""
    from trainer_fsdp_fix.tools.diagnostics import diagnose

    with plain_errors():
        findings, is_main = diagnose(output_dir.expanduser(), timeout)
    problems = [finding.check for finding in findings if not finding.ok]
    verdict = f"not ready: see {', '.join(dict.fromkeys(problems))}" if problems else "ready"
    if is_main and as_json:
        print_json({"findings": [finding._asdict() for finding in findings], "verdict": verdict})
    elif is_main:
        print_table(
            ("check", "", "result"), [(one.check, "ok" if one.ok else "FAILED", one.result) for one in findings]
        )
        click.echo(f"Verdict: {verdict}")
    context.exit(bool(problems))
