"""The errors that this package raises."""

from trainer_fsdp_fix.messages import printable


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved or loaded. The other errors of this package derive from this one.

    It is raised as itself for causes that have no class of their own: a full disk, a tensor of the wrong name or shape,
    or a rank that has died or never made the call.

    If a save or load fails on one rank, every rank raises the same error. The message names that rank, its host and
    the cause. On the rank that failed, `__cause__` is the original exception.
    """

    def __str__(self) -> str:
        return printable(super().__str__(), keep="\n")


class DamagedCheckpointError(CheckpointError):
    """A checkpoint has files that are missing or changed, and no disk has a good copy of them.

    It is also raised for another program's checkpoint that is incomplete, or that holds one rank's flat slices where
    whole weights belong. `trainer-fsdp-fix verify` lists the faults of a folder.
    """


class UnreadableCheckpointError(CheckpointError):
    """Reading a checkpoint gave an I/O error, several times over, so nothing is known about its content.

    The checkpoint does not count as damaged: it is not renamed, deleted or passed over. Try again when the disk works.
    """


class RemoteError(CheckpointError):
    """A bucket, or the folder that is the `remote`, cannot be reached or has refused a request.

    Nothing is known about what it holds, so it does not count as empty or damaged. The local checkpoints are untouched.
    """


class TakenOverError(CheckpointError):
    """A job that started later has taken over the folder that this one saves to, so this one has to stop."""


class NoCheckpointError(CheckpointError, ValueError):
    """There is no checkpoint or file of weights at the given place, on any node.

    It is also a `ValueError`, which stock `Trainer` raises when `resume_from_checkpoint=True` finds nothing, so that
    handlers written for stock `Trainer` go on working.
    """


class NewerFormatError(CheckpointError):
    """A later release of this package wrote the checkpoint, in a format that this release cannot read.

    The checkpoint does not count as damaged: it is never renamed, overwritten or pruned. Upgrade to load it.
    """


class UnsupportedSetupError(CheckpointError):
    """The run is set up in a way that this package cannot save or load correctly.

    Examples are pipeline parallelism, DeepSpeed's NVMe offload, state that cannot be pickled safely, and an unsupported
    version of a library. The trainer raises it before the first step where it can. Trying again does not help: the
    message says what to change.
    """


class OptimizerMismatchError(CheckpointError):
    """A checkpoint has no optimizer state, or its state does not fit this run's optimizer.

    The optimizer's class or its parameters may differ, or the state may be of a kind that loads only with the sharding
    that saved it. Set `allow_fresh_optimizer=True` to load the weights and start a new optimizer instead.
    """
