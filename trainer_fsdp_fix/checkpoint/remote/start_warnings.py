"""The warnings of a job that begins with a remote. Rank 0 calls these functions."""

from collections.abc import Collection

from trainer_fsdp_fix.checkpoint.catalog.entry import Entry, Status
from trainer_fsdp_fix.checkpoint.catalog.history import History
from trainer_fsdp_fix.checkpoint.remote.catalog import RemoteCatalog
from trainer_fsdp_fix.messages import listing, logger


def warn_of_other_contents(catalog: RemoteCatalog, origin: Entry | None) -> None:
    """Warn of what the store holds that is not of the run which continues `origin`."""
    location = catalog.store.location
    if foreign := sorted(catalog.foreign):
        logger.warning(
            "%s holds %s, without a manifest. They are neither resumed from nor pruned. If another program has "
            "written them, a checkpoint of the same name cannot be uploaded.",
            location,
            listing(foreign, 4),
        )
    usable = [entry for entry in History.of(catalog.known.values()).entries if entry.has_weights]
    if usable and not (origin and any(origin.is_related_to(entry) for entry in usable)):
        logger.warning(
            "%s holds checkpoints of an earlier run (%s), and this run does not continue it. To do that instead, "
            "stop now and resume from %s. That run's checkpoints there may be replaced or pruned, as they would "
            "be in a local folder.",
            location,
            listing((entry.name for entry in usable), 4),
            catalog.store.location_of(usable[0].name),
        )


def warn_of_later_checkpoint(catalog: RemoteCatalog, origin: Entry, local: Collection[Entry]) -> None:
    """Warn a script that has looked for the last checkpoint by itself, and so on the disks only."""
    seen = {origin.save_id, *(entry.save_id for entry in local)}
    unseen = [entry for entry in catalog.known.values() if entry.save_id not in seen and entry.finite]
    if later := [entry for entry in unseen if entry.status is Status.WHOLE and entry.continues(origin)]:
        logger.warning(
            "This job goes on from %s, although the run came as far as %s. auto_resume takes the newest "
            "checkpoint, wherever it is.",
            origin.name,
            catalog.store.location_of(max(later, key=lambda entry: entry.age_key).name),
        )


def warn_of_foreign_best(local: Collection[Entry], best: int | None) -> None:
    """Warn if a resume on new nodes is going to miss the best checkpoint."""
    for entry in local:
        if entry.number == best and entry.has_weights and entry.save_id is None:
            logger.warning(
                "%s, the best checkpoint so far, was saved by another program, and is not uploaded. Keep a copy: until "
                "a better one is saved, load_best_model_at_end needs it in the output folder, also on new nodes.",
                entry.name,
            )
