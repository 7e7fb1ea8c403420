"""Caches that must not be shared between nodes."""

import contextlib
import os
import tempfile
from pathlib import Path


def keep_triton_cache_local() -> None:
    """Ranks on several nodes that share one autotune cache make DeepSpeed crash at exit, after a good run."""
    if "TRITON_CACHE_DIR" in os.environ:
        return
    folder = Path(tempfile.gettempdir(), f"triton-cache-{os.getuid()}")
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    is_own = folder.lstat().st_uid == os.getuid()  # Triton runs what it finds there.
    os.environ["TRITON_CACHE_DIR"] = str(folder) if is_own else tempfile.mkdtemp(prefix="triton-cache-")
