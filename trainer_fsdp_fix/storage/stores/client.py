"""`Client`: obstore's clients for one bucket, and a wrapper that turns their errors into `Failure`s."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from trainer_fsdp_fix.errors import RemoteError
from trainer_fsdp_fix.storage.stores.failures import Failure
from trainer_fsdp_fix.storage.stores.services import aws, azure, google
from trainer_fsdp_fix.storage.stores.services.connection import Connection

# The seconds for one request and its retries. One that carries a part of a file may be sharing a slow link.
_SHORT_SECONDS, _LONG_SECONDS = 30.0, 300.0
_RETRIES = 10

_SERVICES = {"s3": aws.connection_to, "gs": google.connection_to, "az": azure.connection_to}

T = TypeVar("T")

_first_user: int | None = None
"""The id of the process that has started obstore's threads. A fork has none of them, and would wait for ever."""


class Client:
    """The clients for one bucket. The constructor reads the environment and the profile, and sends no request to it.

    Attributes:
        short: The client for listings and small objects.
        long: The client for files.
    """

    def __init__(self, scheme: str, bucket: str, timeout: float) -> None:
        self._url = f"{scheme}://{bucket}"
        try:
            self._connection = _SERVICES[scheme](bucket)
        except RemoteError as error:
            raise RemoteError(f"cannot connect to {self._url}: {error}") from None
        self.short = self._connect(min(timeout, _SHORT_SECONDS))
        self.long = self._connect(min(timeout, _LONG_SECONDS))

    def attempt(self, request: Callable[[], T]) -> T | Failure:
        """Make a call to obstore, and return its result or its failure."""
        global _first_user
        _first_user = _first_user or os.getpid()
        if _first_user != os.getpid():
            raise RemoteError(
                f"cannot use {self._url} in a process that was forked from one that had used a bucket, since obstore "
                'would hang. Use it in the parent, or start this process with the method "spawn".'
            )
        return _caught(request)

    def error(self, verb: str, location: str, failure: Failure) -> RemoteError:
        """Return the error to raise for a failure."""
        return RemoteError(f"cannot {verb} {location}: {failure.explain(verb, self._connection)}")

    def _connect(self, seconds: float) -> Any:
        client = _caught(lambda: _new_client(self._connection, timedelta(seconds=seconds)))
        if isinstance(client, Failure):
            raise RemoteError(f"cannot connect to {self._url}: {client.summary()}. Correct the store's variables.")
        return client


def _new_client(connection: Connection, patience: timedelta) -> Any:
    is_plain = (connection.endpoint or "").lower().startswith("http://")
    options: dict[str, Any] = {"timeout": patience, "allow_http": is_plain}
    if connection.certificates:
        options["root_certificate"] = connection.certificates
    return connection.store_class(
        config=connection.config,
        credential_provider=connection.credential_provider,
        client_options=options,
        retry_config={"retry_timeout": patience, "max_retries": _RETRIES},
    )


def _caught(call: Callable[[], T]) -> T | Failure:
    """Return a failure instead of raising it, so that obstore's error becomes the `__context__` of no other."""
    try:
        return call()
    except BaseException as error:
        if isinstance(error, Exception) or type(error).__name__ == "PanicException":  # A panic in Rust.
            return Failure(error)
        raise
