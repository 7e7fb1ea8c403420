"""`Followers`: the work that follows a finished checkpoint beside training, such as its upload."""

from typing import Protocol

from trainer_fsdp_fix.checkpoint.save.committed import CommittedSave
from trainer_fsdp_fix.distributed.ranks import Ranks


class Follower(Protocol):
    """Does something with each finished checkpoint, in a thread of its own. Every rank calls each method."""

    def submit(self, saved: CommittedSave, ranks: Ranks) -> None:
        """Queue a checkpoint, without waiting for earlier ones. The caller may be the thread of a background save."""

    def wait(self, ranks: Ranks) -> None:
        """Wait for the work on all that was submitted, and raise on every rank if it has failed."""


class Followers:
    """The followers of one manager, by name. All ranks must have the same, and must call each method."""

    def __init__(self) -> None:
        self._followers: dict[str, Follower] = {}
        self._handed_over: str | None = None

    def __bool__(self) -> bool:
        return bool(self._followers)

    def __setitem__(self, name: str, follower: Follower) -> None:
        self._followers[name] = follower

    def __delitem__(self, name: str) -> None:
        del self._followers[name]

    def hand_over(self, saved: CommittedSave | None, ranks: Ranks) -> None:
        """Submit a checkpoint whose files are final to each follower, unless it has been submitted already."""
        if saved and saved.manifest.save_id != self._handed_over:
            self._handed_over = saved.manifest.save_id
            for follower in self._followers.values():
                follower.submit(saved, ranks)

    def wait(self, ranks: Ranks) -> None:
        """Wait for each follower, even if another has failed, and raise the first failure."""
        failures = []
        for follower in self._followers.values():
            try:
                follower.wait(ranks)
            except Exception as error:
                failures.append(error)
        if failures:
            raise failures[0]
