"""Connects a custom loop to the remote tier. There is no `train()` to do that in, so a load or save does it."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from accelerate.utils import ProjectConfiguration

from trainer_fsdp_fix.checkpoint.catalog.job import Job
from trainer_fsdp_fix.checkpoint.catalog.naming import Naming
from trainer_fsdp_fix.checkpoint.catalog.retention import Retention
from trainer_fsdp_fix.checkpoint.manager import CheckpointManager
from trainer_fsdp_fix.checkpoint.remote.by_url import CheckpointAtUrl
from trainer_fsdp_fix.checkpoint.remote.tier import RemoteOptions
from trainer_fsdp_fix.config import FSDPSafeConfig
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.errors import RemoteError, UnsupportedSetupError
from trainer_fsdp_fix.hf.accelerate import checkpoint_naming
from trainer_fsdp_fix.storage import folders


class LoopRemote:
    """Applies the settings `remote` and `remote_limit` to one accelerator. Every rank must call each method."""

    def __init__(self, manager: CheckpointManager, config: FSDPSafeConfig) -> None:
        self._manager, self._config = manager, config
        self._begun: Job | None = None

    def connect(self, project: ProjectConfiguration, *, writes: bool) -> None:
        """Connect to the remote if that is yet to be done: list it, and with `writes` check that it can be written."""
        config, remote = self._config, self._manager.remote
        if config.remote_limit and not (config.remote and project.automatic_checkpoint_naming):
            raise UnsupportedSetupError("remote_limit would have no effect without remote and automatic naming.")
        if config.remote is None:
            return
        root = checkpoint_naming.root_of(project) if project.automatic_checkpoint_naming else None
        options = RemoteOptions(str(config.remote), root)
        if remote is None or remote.options != options or (writes and not remote.writes):
            remote, self._begun = self._manager.use_remote(options, writes=writes), None
            if config.auto_resume:
                remote.refuse_second_run()

    @contextlib.contextmanager
    def saving(self, project: ProjectConfiguration, retention: Retention | None) -> Iterator[None]:
        """Surround a save. If the remote turns out to be unusable, the error comes after the local save."""
        failure = None
        try:
            self.connect(project, writes=True)
        except RemoteError as error:
            failure = error
        self._begin(retention or Retention())
        yield
        if failure:
            raise RemoteError(f"{failure}\nThe checkpoint has been saved locally.")

    def wait(self, project: ProjectConfiguration) -> None:
        """Wait for the uploads, including those of checkpoints that the previous job did not upload."""
        if self._manager.remote and self._manager.remote.writes and project.automatic_checkpoint_naming:
            self._begin(checkpoint_naming.retention_of(project, self._config))
        self._manager.drain()

    def _begin(self, retention: Retention) -> None:
        """Begin this job's uploads, once after each load.

        A load does not do this itself, so that a job that only loads cannot disturb one that is saving to the remote.
        """
        manager, remote, job = self._manager, self._manager.remote, self._manager.folders.job
        if remote and remote.writes and self._begun is not job:
            self._begun, root = job, remote.options.root
            remote.begin(job.origin, manager.folders.at(root, Naming.SAVES) if root else None, retention)


@contextlib.contextmanager
def downloaded(url: str, project: ProjectConfiguration, ranks: Ranks) -> Iterator[Path]:
    """Download a checkpoint for a block, into the project's folder or else the system's temporary one."""
    found = CheckpointAtUrl.find(url, ranks)
    home = checkpoint_naming.given(project.project_dir or tempfile.gettempdir())
    scratch = folders.hidden(home, folders.Purpose.SCRATCH, ranks.broadcast("scratch id", folders.new_id()))
    try:
        yield found.fetch_into(scratch, ranks, copy_count=1)
    finally:  # Each step of a load ends with all ranks together, so none is still reading.
        folders.remove(scratch)
