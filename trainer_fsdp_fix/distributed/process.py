"""Ends this rank's process from a background thread, whose exceptions would not reach the script."""

import contextlib
import logging
import os
import sys
from typing import NoReturn

from trainer_fsdp_fix.messages import announce


def end_process(message: str) -> NoReturn:
    """Log an error, and exit at once with status 1."""
    announce(message, logging.ERROR)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(1)
