"""`Connection`: how to reach one bucket, and helpers that read the environment variables for it."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trainer_fsdp_fix.errors import RemoteError

_ENDPOINT = re.compile(r"https?://([\w.-]+|\[[0-9a-f:]+\])(:(?P<port>\d{1,5}))?(/[\w./-]*)?", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True, kw_only=True)
class Connection:
    """What obstore is told about a bucket, and the words in which an error speaks of it.

    obstore reads the service's other variables itself, such as `AWS_SERVER_SIDE_ENCRYPTION`.

    Attributes:
        store_class: obstore's class for the service.
        config: Its settings. They win over the variables that it reads.
        credential_provider: Returns the current credentials. Without one, obstore looks for them.
        endpoint: The URL that the user has given, if any.
        certificates: The authorities to trust besides the system's, in PEM form.
        credentials: Where the credentials come from, such as "the credentials of the AWS profile lab".
        how_to_log_in: A sentence for a user who has no credentials.
        permissions: What the service calls the right to `read`, `write`, `list`, `delete` and `copy`.
    """

    store_class: Callable[..., Any]
    config: Mapping[str, Any] = field(repr=False)
    credential_provider: Callable[[], Any] | None = field(default=None, repr=False)
    endpoint: str | None
    certificates: bytes | None = field(default=None, repr=False)
    credentials: str
    how_to_log_in: str
    permissions: Mapping[str, str]


class Setting(NamedTuple):
    """A value, and where the user has given it."""

    source: str
    value: str

    def __repr__(self) -> str:
        return f"Setting({self.source!r})"  # The value may be a secret.


def variable(*names: str) -> Setting | None:
    """Return the first of some variables that is set and not empty, without the newline of a pasted secret."""
    for name in names:
        if value := os.environ.get(name, "").strip():
            return Setting(name, value)
    return None


def is_true(name: str) -> bool:
    """Return whether a variable is set to true, in one of the spellings that obstore takes."""
    return os.environ.get(name, "").strip().lower() in ("1", "true", "on", "yes", "y")


def checked_endpoint(given: Setting) -> str:
    """Return an endpoint that is safe to show in a message, or raise without repeating it."""
    if "@" in given.value or "?" in given.value:
        raise RemoteError(
            f"{given.source} holds a user, a password or a query. Give only the address there, and the credentials in "
            "their own variables."
        )
    match = _ENDPOINT.fullmatch(given.value)
    if match is None or int(match["port"] or 0) > 65535:
        raise RemoteError(f"{given.source} is not a URL. Give it in the form https://host or http://host:port.")
    return given.value.rstrip("/")
