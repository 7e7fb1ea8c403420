"""`LocalCheckpoint`: a checkpoint on the job's disks that is to be uploaded, and the ranks' attempts at that."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from trainer_fsdp_fix.checkpoint.catalog.entry import Entry
from trainer_fsdp_fix.checkpoint.catalog.retention import Retention
from trainer_fsdp_fix.checkpoint.load.native import NativeSource, choose_manifest, open_native
from trainer_fsdp_fix.checkpoint.remote.catalog import RemoteCatalog
from trainer_fsdp_fix.checkpoint.remote.claim import RemoteClaim
from trainer_fsdp_fix.checkpoint.remote.sharing import deal
from trainer_fsdp_fix.checkpoint.remote.upload import FILES_AT_ONCE, Tags, Upload
from trainer_fsdp_fix.distributed.long_work import Meter, run_long, run_on_main
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import DiskTopology
from trainer_fsdp_fix.errors import DamagedCheckpointError, UnreadableCheckpointError
from trainer_fsdp_fix.formats import manifest
from trainer_fsdp_fix.formats.filenames import rank_of
from trainer_fsdp_fix.storage import files
from trainer_fsdp_fix.storage.threads import for_each


@dataclass(eq=False)
class LocalCheckpoint:
    """A checkpoint that waits for its upload. Every rank must call each method that takes `ranks`.

    Attributes:
        folder: This rank's path to it.
        retention: What the store is to keep once it is there. It is `None` for a folder that is no part of a series.
        is_own: Whether this job has saved it.
        sent: The files that this rank has sent in any attempt. A later attempt does not send them again.
        size: Its bytes, once an attempt has begun.
        refusals: How many attempts have failed although the store could be listed.
    """

    entry: Entry
    folder: Path
    topology: DiskTopology
    retention: Retention | None
    is_own: bool = False
    sent: dict[str, str | None] = field(default_factory=dict)
    size: int = 0
    refusals: int = 0

    def is_gone(self, ranks: Ranks) -> bool:
        """Return whether it has been pruned, or replaced by another save."""
        is_here = False
        if self.topology.is_first_on_disk:
            try:
                summary = manifest.read_summary(self.folder)
                is_here = summary is not None and summary.save_id == self.entry.save_id
            except DamagedCheckpointError:
                is_here = True
        return not any(ranks.gather_counts("is here", is_here))

    def upload(self, catalog: RemoteCatalog, claim: RemoteClaim, meter: Meter, ranks: Ranks) -> None:
        """Send and commit it. If a file is damaged on one disk, another disk's copy is sent instead."""
        try:
            with ranks.together(f"upload {self.entry.name}"):
                self._upload(self._open(ranks, checksums=False), catalog, claim, meter)
        except (DamagedCheckpointError, UnreadableCheckpointError):
            with ranks.together(f"upload {self.entry.name}"):
                self._upload(self._open(ranks, checksums=True), catalog, claim, meter)

    def _open(self, ranks: Ranks, *, checksums: bool) -> NativeSource:
        assert self.entry.save_id
        chosen = choose_manifest(self.folder, self.entry.save_id, self.topology, ranks)
        return open_native(self.folder, chosen, self.topology, ranks, item=None, copies=None, checksums=checksums)

    def _upload(self, source: NativeSource, catalog: RemoteCatalog, claim: RemoteClaim, meter: Meter) -> None:
        ranks, record, name = source.ranks, source.manifest, self.entry.name
        upload, self.size = Upload(catalog.store, name, record, claim.require), record.size
        sizes = {path: one.digest.size for path, one in record.files.items()}
        holders = {path: self._senders_of(path, disks) for path, disks in source.files.locations.items()}
        mine = [path for path, rank in deal(sizes, holders).items() if rank == ranks.rank]
        with self._holding_open(mine) as opened:
            sent = self._sent_by_all(ranks)
            kept = run_on_main(ranks, lambda: upload.begin(sent, catalog.known.get(name)))
            self.sent = {path: tag for path, tag in self.sent.items() if path in kept}
            earlier, unchanged = run_on_main(ranks, lambda: self._find_unchanged(upload, catalog))

            def send(path: str) -> None:
                tag = kept.get(path) or (upload.copy(path, earlier) if path in unchanged else None)
                if tag:
                    meter.add(sizes[path])
                else:
                    tag = upload.send(path, self._chunks(path, sizes[path], opened.get(path)), meter.add)
                self.sent[path] = tag

            run_long(ranks, lambda: for_each(mine, send, FILES_AT_ONCE), meter)
        sent = self._sent_by_all(ranks)

        def commit() -> None:
            # A copy is as good as its source, if that has not been overwritten meanwhile.
            doubtful = unchanged.difference(upload.unchanged_in(earlier)) if unchanged else ()
            upload.commit({path: tag for path, tag in sent.items() if path not in doubtful})

        run_on_main(ranks, commit)

    def _find_unchanged(self, upload: Upload, catalog: RemoteCatalog) -> tuple[str, set[str]]:
        """Return the newest checkpoint in the store, and the files that this one has in common with it."""
        if self.entry.name in catalog.known:  # `Upload.begin` has just moved the checkpoint of that name aside.
            catalog.scan(Ranks(), again=[self.entry.name])
        usable = [entry for entry in catalog.known.values() if entry.has_weights]
        if not usable:
            return "", set()
        newest = max(usable, key=lambda entry: entry.age_key).name
        return newest, set(upload.unchanged_in(newest))

    def _senders_of(self, path: str, disks: Collection[int]) -> list[int]:
        """Return the ranks that may send a file: the one that it is named for if that has it, or else all that do."""
        writer = rank_of(path)
        if writer is not None and self.topology.disk_of[writer % len(self.topology.disk_of)] in disks:
            return [writer % len(self.topology.disk_of)]
        return [rank for disk in disks for rank in self.topology.ranks_on[disk]]

    def _sent_by_all(self, ranks: Ranks) -> Tags:
        """Return on rank 0 what all ranks have sent."""
        reports = ranks.exchange("sent", {0: self.sent})
        return {path: tag for report in reports.values() for path, tag in report.items()}

    @contextlib.contextmanager
    def _holding_open(self, paths: Collection[str]) -> Iterator[Mapping[str, BinaryIO]]:
        """Keep the files open if the folder is not one of a series, as the next save may replace them mid-upload."""
        with contextlib.ExitStack() as stack:
            held = paths if self.retention is None else ()
            yield {path: stack.enter_context((self.folder / path).open("rb")) for path in held}

    def _chunks(self, path: str, size: int, opened: BinaryIO | None) -> Iterator[bytes]:
        try:
            yield from files.chunks_of(opened or self.folder / path, 0, size)
        except OSError as error:
            raise UnreadableCheckpointError(f"{self.folder / path} cannot be read ({error.strerror})") from error
