"""Sends a checkpoint to a store for `copy`, by the same protocol as a run's uploads."""

import contextlib
import threading
from concurrent import futures

from trainer_fsdp_fix.checkpoint.remote import removal
from trainer_fsdp_fix.checkpoint.remote.contents import Contents
from trainer_fsdp_fix.checkpoint.remote.upload import FILES_AT_ONCE, Upload
from trainer_fsdp_fix.errors import DamagedCheckpointError, RemoteError
from trainer_fsdp_fix.storage.threads import for_each, in_thread
from trainer_fsdp_fix.tools.copy_source import CopySource
from trainer_fsdp_fix.tools.copy_target import CopyTarget
from trainer_fsdp_fix.tools.stored_files import Advance, StoredFiles

# The seconds that files which are under way get after Ctrl-C, to remove their temporary parts.
_GRACE_SECONDS = 5.0


def upload(source: CopySource, target: CopyTarget, present: Contents, advance: Advance) -> None:
    """Send what an earlier attempt has not left `present`, and commit the checkpoint.

    After a failure the files that have arrived stay for the next attempt, unless the source is damaged.
    """
    record, earlier = source.record, StoredFiles(target.store, present, source.record)
    good = [path for path in record.files if earlier.read(path, lambda _: None) is None]
    sending = Upload(target.store, target.name, record)
    sent = dict(sending.begin({path: present.objects[path].tag for path in good}))
    advance(sum(record.files[path].digest.size for path in sent))
    try:
        sent |= _send_all(source, sending, [path for path in record.files if path not in sent], advance)
    except DamagedCheckpointError:
        with contextlib.suppress(RemoteError):
            removal.sweep(target.store, target.name)
        raise
    sending.commit(sent)
    if present.receipts:  # Receipts of other saves' unfinished uploads are stale now.
        removal.sweep(target.store, target.name)


def _send_all(source: CopySource, sending: Upload, paths: list[str], advance: Advance) -> dict[str, str | None]:
    """Send some files, and return their tags. Ctrl-C reaches only the main thread, so it is passed on to the others."""
    tags: dict[str, str | None] = {}
    interrupted = threading.Event()

    def advance_or_stop(count: int) -> None:
        if interrupted.is_set():
            raise futures.CancelledError
        advance(count)

    def send(path: str) -> None:
        tags[path] = sending.send(path, source.chunks(path), advance_or_stop)

    work = in_thread(lambda: for_each(paths, send, FILES_AT_ONCE))
    try:
        work.result()
    finally:
        interrupted.set()
        futures.wait([work], _GRACE_SECONDS)
    return tags
