"""Deletes checkpoints from a store, thins them, and sweeps up what killed jobs have left.

The manifest always goes or changes first, so no checkpoint is ever seen half deleted. A receipt then still shows which
objects are ours, until the last of them has gone.
"""

import dataclasses
from collections.abc import Collection

from trainer_fsdp_fix.checkpoint.catalog.entry import Entry
from trainer_fsdp_fix.checkpoint.catalog.optimizer_files import without_optimizer
from trainer_fsdp_fix.checkpoint.remote.contents import Contents
from trainer_fsdp_fix.formats import manifest
from trainer_fsdp_fix.formats.filenames import MANIFEST
from trainer_fsdp_fix.formats.receipt import Receipt
from trainer_fsdp_fix.storage.folders import new_id
from trainer_fsdp_fix.storage.stores.base import TEMPORARY, UPLOADS, Store


def delete(store: Store, entry: Entry) -> None:
    """Delete a checkpoint, unless another save has taken its name. What is not ours in its folder stays."""
    contents = Contents.of(store, entry.name)
    if contents.summary and contents.summary.save_id == entry.save_id:
        uncommit(store, contents)
        sweep(store, entry.name)


def uncommit(store: Store, contents: Contents) -> None:
    """Delete a checkpoint's manifest, which turns its objects into leftovers."""
    _note_objects(store, contents)
    store.delete([f"{contents.name}/{MANIFEST}"])


def thin(store: Store, entry: Entry) -> None:
    """Take the optimizer's state out of a checkpoint, unless another save has taken its name."""
    contents = Contents.of(store, entry.name)
    if contents.summary and contents.summary.save_id == entry.save_id:
        record = without_optimizer(contents.manifest())
        _note_objects(store, contents)
        text = manifest.encode(dataclasses.replace(record, revision=record.revision + 1))
        store.replace(f"{entry.name}/{MANIFEST}", text)
        sweep(store, entry.name)


def sweep(store: Store, name: str) -> None:
    """Delete the leftovers under one name, and then their receipts."""
    contents = Contents.of(store, name)
    if contents.needs_sweep:
        delete_in(store, name, contents.leftovers())
        store.delete([receipt.path for receipt in contents.stale_receipts()])


def sweep_temporary_objects(store: Store) -> None:
    """Delete the half-written files and the probes of killed jobs. No upload may be under way."""
    delete_in(store, UPLOADS, [name for name in store.objects(UPLOADS) if name.endswith(TEMPORARY)])


def delete_in(store: Store, folder: str, paths: Collection[str]) -> None:
    """Delete some objects of one folder."""
    store.delete([f"{folder}/{path}" for path in paths])


def _note_objects(store: Store, contents: Contents) -> None:
    """Write a receipt for a checkpoint's objects, unless it has one that fits. Another tool may have put it there."""
    ours, receipt = contents.ours(), contents.receipt
    if receipt and all(receipt.describes(path, found, store.location) for path, found in ours.items()):
        return
    receipt = Receipt(contents.name, new_id(), store.location, ours)  # A new id: the save's receipt must show damage.
    store.replace(receipt.path, receipt.encode())
