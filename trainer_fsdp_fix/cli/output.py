"""Tables for people, JSON for scripts, and errors without tracebacks."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import click

from trainer_fsdp_fix.errors import CheckpointError, DamagedCheckpointError
from trainer_fsdp_fix.tools import inspection

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
folders_argument = click.argument(
    "folders", nargs=-1, required=True, callback=lambda _, __, paths: tuple(Path(path).expanduser() for path in paths)
)


class MisuseError(click.ClickException):
    exit_code = 2


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except DamagedCheckpointError as error:
        raise click.ClickException(str(error)) from error
    except (CheckpointError, OSError) as error:
        raise MisuseError(str(error)) from error


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2, default=str))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*(Text("" if cell is None else str(cell)) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=1000)).print(table)


def exit_status(with_problems: list[inspection.Found]) -> int:
    """1 for damage. A newer format is not damage, but this release is the wrong tool for it: 2."""
    if not with_problems:
        return 0
    return 2 if all(found.is_newer for found in with_problems) else 1
