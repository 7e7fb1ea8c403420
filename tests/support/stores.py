"""Uses stores from a rank, as the tests of `storage/stores` must: obstore hangs in a fork of a process that has."""

import contextlib
import os
import socket
import traceback

import pytest

from tests.support.buckets import SECRET_KEY
from tests.support.ranks import run
from trainer_fsdp_fix.errors import RemoteError

KEY_ID, TOKEN = "the-key-id-of-the-tests", "the-session-token-of-the-tests"


def in_rank(job):
    return run(job, ranks=1)[0]


def refusal(action, secrets=()):
    """Runs in a rank. The message of the `RemoteError` that `action` raises, with no secret in any error behind it."""
    with pytest.raises(RemoteError) as raised:
        action()
    assert_secrets_kept(raised.value, [SECRET_KEY, KEY_ID, TOKEN, *secrets])
    assert "\n" not in str(raised.value) and "<" not in str(raised.value)
    return str(raised.value)


def assert_secrets_kept(error, secrets):
    """It follows `__context__` also where a traceback would not, as error trackers do."""
    if error is not None:
        shown = repr(error) + "".join(traceback.format_exception_only(error))
        assert not [secret for secret in secrets if secret in shown], shown
        assert_secrets_kept(error.__cause__, secrets)
        assert_secrets_kept(error.__context__, secrets)


def error_body(code, more=""):
    """An answer of S3 that repeats all it was told."""
    echo = f"<AWSAccessKeyId>{KEY_ID}</AWSAccessKeyId><Token-0>{TOKEN}</Token-0>"
    return f'<?xml version="1.0"?>\n<Error><Code>{code}</Code><Message>{KEY_ID}</Message>{more}{echo}</Error>'


def set_variables(monkeypatch, **variables):
    """`None` deletes one."""
    for name, value in variables.items():
        if value is None:
            monkeypatch.delenv(name, raising=False)
        else:
            monkeypatch.setenv(name, str(value))


def forget_variables(monkeypatch, *prefixes):
    set_variables(monkeypatch, **dict.fromkeys(name for name in os.environ if name.startswith(prefixes)))


@contextlib.contextmanager
def closed_port():
    """The address of a port of our own on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"
