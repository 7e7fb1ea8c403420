"""Makes the `Store` for a location."""

import re
from pathlib import Path

from trainer_fsdp_fix import urls
from trainer_fsdp_fix.errors import RemoteError
from trainer_fsdp_fix.storage.stores.base import Store
from trainer_fsdp_fix.storage.stores.folder import FolderStore

OLDEST_OBSTORE = (0, 11)
"""As in the extra `remote`. Older ones know neither `AWS_ENDPOINT_URL_S3` nor a private certificate authority."""


def open_store(location: str, timeout: float = 1800) -> Store:
    """Return the store at what `urls.location_of` has returned. No request to it takes longer than `timeout`.

    Raises:
        RemoteError: If it is a bucket, and obstore is missing or the store's variables are wrong.
    """
    if not urls.is_url(location):
        return FolderStore(Path(location))
    _require_obstore(location)
    from trainer_fsdp_fix.storage.stores.bucket import BucketStore

    return BucketStore(location, timeout)


def _require_obstore(location: str) -> None:
    remedy = "Install it: pip install 'trainer_fsdp_fix[remote]'"
    try:
        import obstore
    except ImportError as error:
        raise RemoteError(f"{location} needs the package obstore. {remedy}") from error
    if tuple(map(int, re.findall(r"\d+", obstore.__version__))) < OLDEST_OBSTORE:
        oldest = ".".join(map(str, OLDEST_OBSTORE))
        raise RemoteError(f"{location} needs obstore {oldest} or later, and this is {obstore.__version__}. {remedy}")
