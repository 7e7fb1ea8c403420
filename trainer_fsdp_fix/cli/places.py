"""The arguments that name a folder or a URL. A URL never becomes a `Path`, which would be a folder named `s3:`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from trainer_fsdp_fix import urls
from trainer_fsdp_fix.cli.output import MisuseError

if TYPE_CHECKING:
    from trainer_fsdp_fix.tools.discovery import Place

Command = TypeVar("Command", bound=Callable[..., Any])


def places_argument(name: str = "folders") -> Callable[[Command], Command]:
    """Return the argument for one or more folders, or one URL."""
    return click.argument(name, nargs=-1, required=True, callback=_to_places)


def to_target(_context: click.Context, _parameter: click.Parameter, value: str) -> str:
    """Check a folder or a URL that is to be written. It stays as it was typed, since a final slash has a meaning."""
    if not value.strip():
        raise MisuseError("TARGET is empty. Name a folder or a URL.")
    _to_place(value)
    return value


def refuse_url(value: str | None, message: str) -> None:
    """Raise `message` for a URL. The message must not repeat it, for it may hold a secret."""
    if value and _is_url(value):
        raise MisuseError(message)


def _to_places(_context: click.Context, _parameter: click.Parameter, values: Sequence[str]) -> "tuple[Place, ...]":
    if len(values) > 1 and any(map(_is_url, values)):
        raise MisuseError("a URL must be the only checkpoint or run that is named. It has the files of all nodes.")
    return tuple(map(_to_place, values))


def _to_place(value: str) -> "Place":
    if not _is_url(value):
        return Path(value).expanduser()
    try:
        return urls.location_of(f"{value.strip()}/")
    except ValueError as error:
        raise MisuseError(str(error)) from None


def _is_url(value: str) -> bool:
    """Return whether `value` is a URL. A bare `s3:` counts too, since an unset shell variable can leave just that."""
    return urls.is_url(f"{value}/")
