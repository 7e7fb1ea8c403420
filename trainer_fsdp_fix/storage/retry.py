"""Tries a read again after an error that may pass, such as a network filesystem's stale handle."""

import errno

import tenacity

# These errors say for certain what is at a path, so trying again would not help.
_ANSWERS = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR)

retried = tenacity.retry(
    retry=tenacity.retry_if_exception(lambda error: isinstance(error, OSError) and error.errno not in _ANSWERS),
    wait=tenacity.wait_exponential(multiplier=0.1),
    stop=tenacity.stop_after_attempt(6),
    reraise=True,
)
"""Decorates a function that only reads. It gets six attempts in about three seconds, and the last error is raised."""
