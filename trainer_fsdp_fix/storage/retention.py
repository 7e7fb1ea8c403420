"""Which checkpoints to delete. A pure policy."""

from collections.abc import Collection, Sequence


def expired(oldest_first: Sequence[str], limit: int | None, protected: Collection[str]) -> list[str]:
    """The oldest checkpoints beyond `limit`. Protected ones count towards the limit, and stay even beyond it."""
    if limit is None or limit <= 0:
        return []
    return [name for name in oldest_first if name not in protected][: max(0, len(oldest_first) - limit)]
