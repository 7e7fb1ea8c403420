"""Keeps unfinished checkpoints out of uploads to the Hub."""

from collections.abc import Iterable

from trainer_fsdp_fix.hf.patches.declaration import Lifetime, Patch

IGNORE_PATTERNS = Patch(
    "huggingface_hub.utils:DEFAULT_IGNORE_PATTERNS",
    reason="Gains the names of temporary and damaged checkpoints. An upload runs in the background and can meet the "
    "next save, and `Trainer` has no argument for more patterns.",
    lifetime=Lifetime.PROCESS,
)


def keep_out_of_uploads(patterns: Iterable[str]) -> None:
    """Make every later folder upload of this process skip the paths that match these glob patterns."""
    ignored = IGNORE_PATTERNS.get()  # Changed in place, because other modules have imported the list.
    for pattern in patterns:
        if pattern not in ignored:
            ignored.append(pattern)
