"""`HookQueue`: runs functions that read a finished checkpoint in threads, and keeps the checkpoint until they end."""

import contextlib
import contextvars
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trainer_fsdp_fix.checkpoint.lifecycle.pins import Pins
from trainer_fsdp_fix.checkpoint.save.committed import CommittedSave
from trainer_fsdp_fix.checkpoint.save.followers import Followers
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.messages import announce, listing, logger

# How many earlier checkpoints the hooks may still be reading after a save. With more, they have fallen behind.
_MOST_BEHIND = 1
# While they wait for hooks, the ranks run a collective this often, so that a long upload causes no timeout.
_POLL_SECONDS = 1.0
# A wait is logged once it has lasted this long.
_QUIET_SECONDS = 5.0


@dataclass(frozen=True)
class Hook:
    """One call to make when a checkpoint is finished. It sees the context variables of the code that created it.

    Attributes:
        label: What messages call it.
        call: It must use no collective, and must not change the checkpoint.
        lane: The hooks of one lane share a thread, and run in the order in which they were given.
    """

    label: str
    call: Callable[[], object]
    lane: str = "hooks"
    variables: contextvars.Context = field(default_factory=contextvars.copy_context)


@dataclass(frozen=True, eq=False)
class _Reader:
    """Something that reads a checkpoint, or is waiting for its turn to."""

    checkpoint: str
    label: str
    lane: str | None

    def __str__(self) -> str:
        return f"{self.label} on {self.checkpoint}"


class _Failure(NamedTuple):
    message: str
    error: BaseException


_Filter = Callable[[_Reader], bool]


class HookQueue:
    """The follower that runs hooks. Every rank must make it, at the same save, but each has hooks of its own, or none.

    Every rank must call each method that takes `ranks`. A save goes like this:

        with manager.saving(target) as pending:
            pending.add(items)
            queue.expect(target.name, hooks, ranks)
        queue.keep_up(ranks, may_wait=True)
    """

    def __init__(self, followers: Followers, pins: Pins) -> None:
        followers["hooks"] = self
        self._pins = pins
        self._newest = ""
        self._expected: Sequence[Hook] = ()
        self._lanes: dict[str, ThreadPoolExecutor] = {}
        self._has_warned = False
        self._changed = threading.Condition()  # Guards the rest.
        self._readers: list[_Reader] = []
        self._failures: list[_Failure] = []

    def expect(self, checkpoint: str, hooks: Sequence[Hook], ranks: Ranks) -> None:
        """Register the hooks for the current save. If it will replace a checkpoint that is being read, wait first."""
        self._wait_for(lambda reader: reader.checkpoint == checkpoint, ranks)
        self._newest, self._expected = checkpoint, hooks

    def submit(self, saved: CommittedSave, ranks: Ranks) -> None:
        """Start the hooks of the save that has just been finished, unless they have been started."""
        if saved.folder.name != self._newest:  # They are meant for a later save.
            return
        hooks, self._expected = self._expected, ()
        for hook in hooks:
            if hook.lane not in self._lanes:
                self._lanes[hook.lane] = ThreadPoolExecutor(1, f"fsdp_safe {hook.lane}")
            reader = _Reader(saved.folder.name, hook.label, hook.lane)
            self._track(reader, self._lanes[hook.lane].submit(self._run, hook, reader, ranks))

    def keep_until_done(self, checkpoint: str, label: str, future: Future[Any]) -> None:
        """Protect a checkpoint from pruning until another library's `future` is done. `wait` waits for that too."""
        self._track(_Reader(checkpoint, label, None), future)

    def keep_up(self, ranks: Ranks, *, may_wait: bool) -> None:
        """Raise the errors of hooks so far, and warn if the hooks have fallen behind.

        Call it after a save and not before, so that neither an error nor a wait costs a checkpoint. With `may_wait`, it
        waits until they have caught up, which bounds the number of checkpoints that they keep from being pruned.
        """
        with self._changed:
            earlier = list(dict.fromkeys(one.checkpoint for one in self._readers if one.checkpoint != self._newest))
        overdue = earlier[:-_MOST_BEHIND]
        late = _joined(ranks.gather("late hooks", self._names(lambda reader: reader.checkpoint in overdue)))
        if late and ranks.is_main and not self._has_warned:
            self._has_warned = True
            result = "Training waits, so that old checkpoints can be deleted" if may_wait else "The backlog will grow"
            logger.warning(
                "Checkpoints are saved faster than they are read: %s has not ended at %s. %s. Save less often.",
                late,
                self._newest,
                result,
            )
        if late and may_wait:
            self._wait_for(lambda reader: reader.checkpoint in overdue, ranks)
        self._raise_failures(ranks)

    def is_busy(self, lane: str) -> bool:
        """Return whether this rank has a hook in `lane` that has not ended."""
        return bool(self._names(lambda reader: reader.lane == lane))

    def wait_for_lane(self, lane: str, ranks: Ranks) -> None:
        """Wait for the hooks in `lane`, and leave their errors for later. With `Ranks()`, a rank may call it alone."""
        self._wait_for(lambda reader: reader.lane == lane, ranks)

    def wait(self, ranks: Ranks) -> None:
        """Wait for all hooks, and raise on every rank if one has failed."""
        self._wait_for(lambda _: True, ranks)
        while self._lanes:
            self._lanes.popitem()[1].shutdown()
        self._raise_failures(ranks)

    def wait_quietly(self) -> None:
        """Wait for this rank's hooks after another error. Their own errors have been logged, and are not raised."""
        with contextlib.suppress(CheckpointError):
            self.wait(Ranks())

    def _run(self, hook: Hook, reader: _Reader, ranks: Ranks) -> None:
        try:
            hook.variables.run(hook.call)
        except BaseException as error:  # Even `sys.exit` would otherwise end nothing but this call, unnoticed.
            message = f"{reader} failed: rank {ranks.rank} on {ranks.host}: {type(error).__name__}: {error}"
            logger.error("%s", message, exc_info=error)
            with self._changed:
                self._failures.append(_Failure(message, error))

    def _track(self, reader: _Reader, future: Future[Any]) -> None:
        pin = contextlib.ExitStack()
        pin.enter_context(self._pins.holding(reader.checkpoint))
        with self._changed:
            self._readers.append(reader)

        def release(_: object) -> None:
            pin.close()  # First, so that whoever has waited for this reader can prune its checkpoint.
            with self._changed:
                self._readers.remove(reader)
                self._changed.notify_all()

        future.add_done_callback(release)

    def _names(self, chosen: _Filter) -> list[str]:
        with self._changed:
            return [str(reader) for reader in self._readers if chosen(reader)]

    def _wait_for(self, chosen: _Filter, ranks: Ranks) -> None:
        """Wait, for however long, until no rank has one of the chosen readers."""
        began, has_announced = time.monotonic(), False
        with ranks.together("wait for the hooks on finished checkpoints"):
            while busy := _joined(ranks.gather("busy hooks", self._names(chosen))):
                if ranks.is_main and not has_announced and time.monotonic() - began > _QUIET_SECONDS:
                    has_announced = True
                    announce(f"Waiting for {busy}.", logging.WARNING)
                with self._changed:
                    self._changed.wait_for(lambda: not self._names(chosen), min(_POLL_SECONDS, ranks.timeout / 4))

    def _raise_failures(self, ranks: Ranks) -> None:
        with self._changed:
            mine, self._failures = self._failures, []
        if messages := _joined(ranks.gather("failed hooks", [failure.message for failure in mine]), "; "):
            cause = mine[0].error if mine else None
            raise CheckpointError(f"{messages}\nThe save itself has succeeded.") from cause


def _joined(reports: list[list[str]], separator: str = ", ") -> str:
    """List the first few distinct texts that the ranks have reported. It is empty if there are none."""
    return listing(dict.fromkeys(text for report in reports for text in report), 3, separator)
