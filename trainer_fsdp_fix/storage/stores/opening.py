"""Makes the `Store` for a location."""

from pathlib import Path

from trainer_fsdp_fix import urls
from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.storage.stores.base import Store
from trainer_fsdp_fix.storage.stores.folder import FolderStore


def open_store(location: str, timeout: float = 1800) -> Store:
    """Return the store at what `urls.location_of` has returned. No request to it takes longer than `timeout`."""
    if not urls.is_url(location):
        return FolderStore(Path(location))
    try:
        from trainer_fsdp_fix.storage.stores.bucket import BucketStore
    except ModuleNotFoundError as error:
        raise UnsupportedSetupError(
            f"{location} needs the package {error.name}. Install it: pip install 'trainer_fsdp_fix[remote]'"
        ) from error
    return BucketStore(location, timeout)
