"""The errors that this package raises."""


class CheckpointError(RuntimeError):
    """Base of every error about a checkpoint. Raised on all ranks, with the same message."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint has files that are missing or changed, and no good copy of them."""


class NoCheckpointError(CheckpointError, ValueError):
    """There is no checkpoint to load. Also a `ValueError`, which is what stock `Trainer` raises."""


class NewerFormatError(CheckpointError):
    """A later release wrote the checkpoint. Nothing is known to be wrong with it, and it is left alone."""


class UnsupportedSetupError(CheckpointError):
    """The run is set up in a way that cannot be saved whole."""


class OptimizerMismatchError(CheckpointError):
    """A checkpoint has no optimizer state, or none that fits this run's optimizer."""
