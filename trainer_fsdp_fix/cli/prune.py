"""`prune`: deletes and thins the checkpoints of an output folder."""

from pathlib import Path
from typing import Any

import click

from trainer_fsdp_fix.cli.output import echo, json_option, plain_errors, print_json, print_table
from trainer_fsdp_fix.cli.places import refuse_url

_COUNT = click.IntRange(1)


@click.command()
@click.argument("folders", nargs=-1, required=True)
@click.option("--save-total-limit", "--limit", "limit", type=_COUNT, metavar="N", help="Keep the newest N.")
@click.option("--keep-every", type=_COUNT, metavar="N", help="Also keep the steps that are multiples of N.")
@click.option("--keep-best", type=_COUNT, metavar="N", help="Also keep the best N by the metric.")
@click.option(
    "--keep-resumable", type=_COUNT, metavar="N", help="Of our checkpoints, only the newest N keep their optimizer."
)
@click.option("--metric", metavar="NAME", help="The metric for --keep-best, if it is not the run's.")
@click.option(
    "--greater-is-better/--less-is-better",
    default=None,
    help="For --metric. By default, less is better if its name ends in loss.",
)
@click.option("--dry-run", is_flag=True, help="Print what would be done, and change nothing.")
@click.option("--force", is_flag=True, help="Go ahead although a job seems to be training there.")
@json_option
def prune(folders: tuple[str, ...], dry_run: bool, force: bool, as_json: bool, **options: Any) -> None:
    """Delete old checkpoints, by the same policies as a run. An option that is left out is as the run had it.

    FOLDERS are an output folder, or one from each node.
    """
    for folder in folders:
        refuse_url(folder, "prune takes folders, and no URL. A run prunes its own remote, by the setting remote_limit.")

    from trainer_fsdp_fix.tools import prune as tool

    settings = {name: value for name, value in options.items() if value is not None}
    if "metric" in settings:
        settings.setdefault("greater_is_better", not settings["metric"].endswith("loss"))
    with plain_errors():
        outcomes = tool.prune([Path(folder).expanduser() for folder in folders], settings, dry_run=dry_run, force=force)
    if as_json:
        print_json([outcome._asdict() for outcome in outcomes])
        return
    rows = ((one.checkpoint, one.state, one.action, ", ".join(one.kept)) for one in outcomes)
    print_table(("checkpoint", "state", "action", "kept as"), rows)
    deleted, thinned = (sum(one.action == action for one in outcomes) for action in ("delete", "thin"))
    if dry_run:
        echo(f"Nothing was changed. Without --dry-run, {deleted} would be deleted and {thinned} thinned to weights.")
    else:
        echo(f"Deleted {deleted}, and thinned {thinned} to weights.")
