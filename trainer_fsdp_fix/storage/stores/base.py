"""`Store`: the few operations that the remote tier needs of a bucket or a folder."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from typing import NamedTuple

from trainer_fsdp_fix.storage.folders import HIDDEN_PREFIX

UPLOADS = f"{HIDDEN_PREFIX}uploads"
"""The folder of a store for what belongs to no checkpoint: receipts, and temporary objects."""
TEMPORARY = ".tmp"
"""How the names of those temporary objects end."""

NO_CONDITIONAL_WRITES = (
    "the store has no conditional writes (If-None-Match), which keep two jobs from overwriting each other. Upgrade "
    "it, or use another store or a folder."
)


class StoredObject(NamedTuple):
    """What a listing says about an object. Its `tag`, such as an ETag, changes when it is overwritten."""

    size: int
    tag: str


class Store(ABC):
    """Objects under one `location`, by their paths relative to it. An object appears whole and durable, or not at all.

    Threads may share a store. Each method raises `RemoteError` if the store cannot be reached or refuses, and
    `FileNotFoundError` only if the store has answered that an object which it is to read does not exist.
    """

    def __init__(self, location: str) -> None:
        self.location = location

    def location_of(self, path: str) -> str:
        """Return the URL or the absolute path of an object or a folder."""
        return f"{self.location}/{path}"

    def prepare(self) -> None:  # noqa: B027
        """Make the location, if it is of a kind that has to be made before anything is written there."""

    def is_protected(self, folder: str) -> bool:
        """Return whether the user has marked a folder as not to be changed."""
        return False

    @abstractmethod
    def folders(self) -> set[str]:
        """Return the names of the folders at the top."""

    @abstractmethod
    def objects(self, folder: str) -> dict[str, StoredObject]:
        """Return all objects under a folder, which need not exist, by their paths relative to it."""

    @abstractmethod
    def stream(self, path: str, start: int, stop: int) -> Iterator[bytes]:
        """Yield a range of an object's bytes."""

    @abstractmethod
    def read(self, path: str) -> bytes:
        """Return a small object."""

    @abstractmethod
    def replace(self, path: str, data: bytes) -> None:
        """Write a small object, whether or not there is one."""

    @abstractmethod
    def create(self, path: str, chunks: Iterator[bytes], size: int) -> str | None:
        """Write an object of `size` bytes, and return its tag. If `chunks` raises, nothing is written.

        Returns `None`, and changes nothing, if the object exists. A bucket can tell that only for a small object, and
        overwrites a large one.
        """

    @abstractmethod
    def create_exclusively(self, path: str, data: bytes) -> bool:
        """Write an object unless it exists, and return whether it did. Of several writers, only one can succeed."""

    @abstractmethod
    def copy(self, source: str, target: str, size: int) -> str | None:
        """Copy an object without moving its bytes through this process, and return the tag of the copy.

        Returns `None` if the store cannot do that.
        """

    @abstractmethod
    def delete(self, paths: Collection[str]) -> None:
        """Delete those of some objects that exist."""
