"""What the commands share: common options, tables, JSON, exit statuses, and errors without tracebacks."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING

import click

from trainer_fsdp_fix.errors import CheckpointError, DamagedCheckpointError, RemoteError, UnreadableCheckpointError
from trainer_fsdp_fix.messages import printable

if TYPE_CHECKING:
    from trainer_fsdp_fix.tools import inspection

# Wide enough that no cell wraps, so that a row in a file or a pipe is one line.
_WIDTH_WITHOUT_TERMINAL = 1000


class ExitStatus(IntEnum):
    """The exit statuses that scripts can rely on."""

    GOOD = 0
    FAILED = 1
    """A checkpoint is damaged or cannot be read, or a check of `doctor` failed."""
    MISUSE = 2


class MisuseError(click.ClickException):
    """The command cannot do what it was asked. click prints the message, and exits with status 2."""

    exit_code = ExitStatus.MISUSE.value

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Turn the errors that a user can act on into a message and an exit status: 1 for bad files, 2 for the rest."""
    try:
        yield
    except (DamagedCheckpointError, UnreadableCheckpointError, RemoteError) as error:
        raise click.ClickException(printable(error)) from error
    except (CheckpointError, OSError) as error:
        raise MisuseError(str(error)) from error


def echo(line: str = "", *, err: bool = False) -> None:
    """Print one line. What a terminal would act on, such as an escape or a line break in a name, is written out."""
    click.echo(printable(line), err=err)


def warn(lines: Iterable[str]) -> None:
    """Print each line as a warning. It goes to stderr, so that `--json` stays JSON."""
    for line in lines:
        echo(f"Warning: {line}", err=True)


def print_json(value: object) -> None:
    """Print `value` as JSON. What JSON has no type for, such as a path, becomes a string."""
    click.echo(json.dumps(value, indent=2, default=str))


def print_list(heading: str, lines: Iterable[str]) -> None:
    """Print a heading, and each line under it as a bullet."""
    echo(heading)
    for line in lines:
        echo(f"  - {line}")


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print an aligned table, with an empty cell for `None`."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        # In a plain string, rich would read square brackets as markup.
        table.add_row(*(Text("" if cell is None else printable(cell)) for cell in row))
    console = Console()
    if not console.is_terminal:
        console = Console(width=_WIDTH_WITHOUT_TERMINAL)
    console.print(table)


def exit_status(with_problems: "list[inspection.Found]") -> ExitStatus:
    """Return the exit status of `inspect` or `verify`, given the checkpoints in which it found problems."""
    from trainer_fsdp_fix.checkpoint.catalog.entry import Status

    if not with_problems:
        return ExitStatus.GOOD
    # A newer format is not damage: this release is the wrong tool for it.
    if all(found.status is Status.NEWER for found in with_problems):
        return ExitStatus.MISUSE
    return ExitStatus.FAILED
