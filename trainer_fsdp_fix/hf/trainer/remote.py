"""Connects a trainer to the remote tier: before a resume, as training begins, in its logs, and for its best model."""

import contextlib
from pathlib import Path

from trainer_fsdp_fix import urls
from trainer_fsdp_fix.checkpoint.catalog.entry import Entry
from trainer_fsdp_fix.checkpoint.load.opening import OpenCheckpoint, open_checkpoint
from trainer_fsdp_fix.checkpoint.remote.by_url import CheckpointAtUrl
from trainer_fsdp_fix.checkpoint.remote.tier import RemoteOptions
from trainer_fsdp_fix.errors import CheckpointError, NoCheckpointError, UnsupportedSetupError
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.hf.trainer.retention import retention_of
from trainer_fsdp_fix.messages import logger

# The keys in the training log for the fields of `LagFigures`.
_METRICS = ("checkpoint_remote_lag_steps", "checkpoint_remote_lag_seconds", "checkpoint_upload_seconds")


class Remote:
    """Applies the settings `remote` and `remote_limit` to a trainer.

    Every rank must call each method, apart from `note_stop` and `metrics`.
    """

    def __init__(self, context: TrainerContext) -> None:
        self._context = context
        self._best: tuple[Path, Entry] | None = None  # The best checkpoint at the resume, if the remote has it.
        self._has_begun = False

    def connect(self, *, is_told_to_resume: bool) -> None:
        """Check access to the remote and list its checkpoints, at the start of `train()`."""
        context, config = self._context, self._context.config
        self._best, self._has_begun = None, False
        if config.remote is None:
            if config.remote_limit:
                raise UnsupportedSetupError("remote_limit would have no effect, because remote is not set.")
            return
        if context.output_dir.trial is not None:
            raise UnsupportedSetupError(
                "the trials of a hyperparameter search would overwrite each other in the remote. Search without remote."
            )
        options = RemoteOptions(str(config.remote), context.output_dir.root.absolute())
        remote = context.manager.use_remote(options, writes=True)
        if not any(context.ranks.gather_counts("resumes", is_told_to_resume)):
            remote.refuse_second_run()

    def begin(self) -> None:
        """Claim the remote for this job, and upload what the previous job could not."""
        context, manager = self._context, self._context.manager
        if manager.remote and not self._has_begun:  # `auto_find_batch_size` may start the loop again.
            self._has_begun = True
            manager.remote.take_over()
            retention = context.ranks.broadcast("retention", retention_of(context))
            manager.remote.begin(manager.folders.job.origin, manager.folders.at(context.output_dir.root), retention)

    def note_stop(self) -> None:
        """Note that training has been cut short, so that the process ends as soon as the run is safe."""
        if remote := self._context.manager.remote:
            remote.note_stop()

    def metrics(self) -> dict[str, float]:
        """Return how far the uploads lag behind training, for the training log."""
        remote = self._context.manager.remote
        return dict(zip(_METRICS, remote.lag.figures(), strict=True)) if remote else {}

    def find_best(self, resumed: OpenCheckpoint, step: int, local: Path | None) -> Path | None:
        """Return the path of the best checkpoint after a resume. `local` is where the disks have it, if they do.

        One in the remote is downloaded only by `fetch_best`, since a better one may come before it is needed.
        """
        context, remote, name = self._context, self._context.manager.remote, f"checkpoint-{step}"
        root = context.output_dir.root
        assert resumed.entry
        for entry in remote.fallback.entries.values() if remote else ():
            if entry.number == step and entry.save_id and entry.has_weights and resumed.entry.continues(entry):
                # Retention protects the best checkpoint only if its path is in the output folder.
                self._best = (local if local and local.parent.resolve() == root.resolve() else root / name, entry)
                return self._best[0]
        if local is None and resumed.url and context.trainer.args.load_best_model_at_end:
            with contextlib.suppress(NoCheckpointError):
                found = CheckpointAtUrl.find(f"{urls.split(resumed.url)[0]}/{name}", context.ranks)
                if resumed.entry.continues(found.entry):
                    return found.fetch_into(root, context.ranks, context.config.copy_count)
        return local

    def offer_best(self) -> None:
        """Call `fetch_best` in case the script reads the best checkpoint after training. A failure only warns."""
        try:
            self.fetch_best()
        except CheckpointError as error:
            if not self._context.ranks.in_contact:
                raise
            if self._context.ranks.is_main:
                logger.warning("The best checkpoint is not in the output folder: %s", error)

    def fetch_best(self) -> None:
        """Download the best checkpoint if only the remote has it, or those of its files that are damaged here."""
        context, remote = self._context, self._context.manager.remote
        best = context.ranks.broadcast("best", context.trainer.state.best_model_checkpoint) if remote else None
        if remote and best and self._best and Path(best).name == self._best[0].name:
            (folder, entry), self._best = self._best, None
            remote.fallback.open(folder, entry, lambda: open_checkpoint(folder, context.ranks))
