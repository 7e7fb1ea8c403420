"""The logger, and the wording of sizes and lists in messages."""

import difflib
import logging
from collections.abc import Iterable

# A child of transformers' logger, so that its handlers and `log_level` govern this one.
logger = logging.getLogger("transformers.trainer_fsdp_fix")


def readable_size(size: float) -> str:
    """`14.2 GB` for 14_200_000_000."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def listing(items: Iterable[object], limit: int = 8, separator: str = ", ") -> str:
    """The first few items, and how many more there are."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return separator.join(texts[:limit]) + rest


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest name, with a space before it, or nothing."""
    nearest = difflib.get_close_matches(wrong, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
