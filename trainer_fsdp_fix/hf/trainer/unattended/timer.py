"""Decides by the clock when to save and when to stop. It reads no clock itself."""

from dataclasses import dataclass

# A step or a save may take this many times as long as the longest so far.
_SAFETY = 2.0
# The time that is left for the process to end: this share of the job's length, but no more than a minute.
_EXIT_SHARE, _LONGEST_EXIT = 0.02, 60.0


@dataclass
class Timer:
    """The times of one `train()` on one rank, in seconds on one clock."""

    began: float
    save_every: float | None = None
    deadline: float | None = None
    guessed_save: float = 0.0
    """How long a save might take, for as long as none has been timed."""
    evaluation: float | None = 0.0
    """How long an evaluation took in earlier jobs, or `None` if the run will evaluate and never has."""

    def __post_init__(self) -> None:
        self._last_step = self._last_save = self.began
        self._steps = 0
        self._longest_step = 0.0

    def note_step(self, now: float) -> None:
        """Note the end of a step. Its time includes any evaluation since the step before."""
        seconds, self._last_step = now - self._last_step, now
        self._steps += 1
        # The first step includes warm-up, compilation and seeking in the data, so the second step's time replaces it.
        self._longest_step = seconds if self._steps <= 2 else max(self._longest_step, seconds)

    def note_save(self, now: float) -> None:
        """Note that training goes on after a save, which restarts the wait for `save_every`."""
        self._last_save = now

    def wants_save(self, now: float, longest_save: float) -> bool:
        """Return whether `save_every` has passed, or a first save is due so that it is timed before the deadline."""
        if self.save_every is not None and now - self._last_save >= self.save_every:
            return True
        if longest_save or self.deadline is None:
            return False
        # A first evaluation may outlast the job. Without a checkpoint, every later job would then end the same way.
        is_half_over = now >= (self.began + self.deadline) / 2
        return (self.evaluation is None and is_half_over) or self._is_too_late_for(now, self.guessed_save)

    def wants_stop(self, now: float, longest_save: float, *, is_saving: bool, uploads: float = 0.0) -> bool:
        """Return whether the deadline leaves no room for another step and a save.

        `is_saving` says that a background save has to finish first. `uploads` are the seconds for the last uploads.
        """
        return self._is_too_late_for(now, longest_save * (2 if is_saving else 1) + uploads)

    def _is_too_late_for(self, now: float, saving: float) -> bool:
        if self.deadline is None:
            return False
        to_exit = min(_LONGEST_EXIT, _EXIT_SHARE * max(0.0, self.deadline - self.began))
        step = max(self._longest_step, self.evaluation or 0.0)
        return now + _SAFETY * (step + saving) + to_exit >= self.deadline
