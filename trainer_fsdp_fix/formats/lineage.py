"""`Lineage`: where a save stands in the history of its folder. It orders saves without a clock.

A **run** begins at step 0, and goes on through any number of resumes. A **job** is one stretch of it, from a start or a
resume until the process ends. A save's **line** is that save and all that it continues, so a rollback gives a run a
second line. A checkpoint that has no lineage, such as stock Trainer's or one in format 1, is **untracked**.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from trainer_fsdp_fix.formats.json_values import count, identifier, optional_count, typed


@dataclass(frozen=True)
class Lineage:
    """What a checkpoint records about the saves that came before it."""

    run: str
    job: str
    generation: int = 1
    """Higher than that of every other job whose checkpoints this job has seen."""
    count: int = 0
    """How many saves the line has, with this one."""
    parent: str | None = None
    """The id of the save that this one continues."""
    earlier_jobs: Mapping[str, int] = field(default_factory=dict)
    """For earlier jobs on the line, the `count` of the last of their saves that is on it."""
    base: int | None = None
    """The number of the untracked checkpoint in this folder from which the line began, if it began from one."""
    seen_runs: tuple[str, ...] = ()
    """Other runs that were in the folder before this save."""
    seen_untracked: int | None = None
    """The highest number of an untracked checkpoint that was in the folder before this save."""

    @property
    def order(self) -> tuple[int, int]:
        """Higher for the later of two saves, provided that one `follows` the other."""
        return self.generation, self.count

    def includes(self, other: "Lineage") -> bool:
        """Return whether `other` is this save, or one that it continues through any number of saves."""
        last = self.count if other.job == self.job else self.earlier_jobs.get(other.job, 0)
        return other.count <= last

    def follows(self, other: "Lineage | None", number: int) -> bool:
        """Return whether this save is known to be later than another, whose `number` counts if it is untracked."""
        if other is None:
            return self.seen_untracked is not None and number <= self.seen_untracked
        return other.order < self.order and self.knows(other.run)

    def knows(self, run: str) -> bool:
        """Return whether `run` is this one, or was in the folder before this save."""
        return run == self.run or run in self.seen_runs

    @classmethod
    def decode(cls, entry: Any) -> "Lineage":
        """Check and convert what `dataclasses.asdict` has made of a lineage."""
        return cls(
            run=identifier(entry["run"]),
            job=identifier(entry["job"]),
            generation=count(entry["generation"]),
            count=count(entry["count"]),
            parent=None if entry["parent"] is None else identifier(entry["parent"]),
            earlier_jobs={identifier(job): count(last) for job, last in typed(entry["earlier_jobs"], dict).items()},
            base=optional_count(entry["base"]),
            seen_runs=tuple(identifier(run) for run in typed(entry["seen_runs"], list)),
            seen_untracked=optional_count(entry["seen_untracked"]),
        )
