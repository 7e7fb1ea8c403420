"""`Alarm`: lets one rank reach the others while they are stuck in a collective, through the key-value store."""

import contextlib
import json
from typing import Any

from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.registry import job_store


class Alarm:
    """A message that any rank may post. Only the first is kept.

    Every rank must call the constructor. Any thread may use the result.
    """

    def __init__(self, ranks: Ranks) -> None:
        ranks.barrier("alarm")
        self._key = ranks.position  # The store may still hold the alarms of an earlier attempt.
        self._store = job_store("alarm") if ranks.size > 1 else None
        self._message: Any = None

    def post(self, message: Any) -> None:
        """Post a value that JSON can hold, unless another rank has been faster."""
        if self._store is not None:
            with contextlib.suppress(RuntimeError):  # The store has ended with the rank that it lived in.
                message = json.loads(self._store.compare_set(self._key, "", json.dumps(message)))
        self._message = message

    def read(self) -> Any:
        """Return the message, or `None` if there is none yet. Raises `RuntimeError` if the store has gone."""
        if self._message is None and self._store is not None and self._store.check([self._key]):
            self._message = json.loads(self._store.get(self._key))
        return self._message
