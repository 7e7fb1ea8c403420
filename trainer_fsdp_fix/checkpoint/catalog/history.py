"""Orders the checkpoints of a folder by their lineage, which `formats/lineage.py` explains. No clock is involved."""

from collections.abc import Iterable
from typing import NamedTuple

from trainer_fsdp_fix.checkpoint.catalog.entry import Entry, Status, require_all_readable
from trainer_fsdp_fix.errors import CheckpointError
from trainer_fsdp_fix.formats.lineage import Lineage


class History(NamedTuple):
    """The checkpoints of a folder as seen from the line that was trained last. Each list has the newest first."""

    line: list[Entry]
    branches: list[Entry]
    """Those of the same run that a rollback has left behind."""
    other_runs: list[Entry]
    tip: Entry | None
    """The newest checkpoint that has a lineage. In `line`, only untracked ones that were written later precede it."""

    @classmethod
    def of(cls, entries: Iterable[Entry], tip: Entry | None = None) -> "History":
        """Sort some entries. The line ends at `tip` if that is given, and otherwise at the newest."""
        newest_first = sorted(entries, key=lambda entry: entry.age_key, reverse=True)
        is_given = tip is not None
        tip = tip or next((entry for entry in newest_first if entry.lineage), None)
        if tip is None or tip.lineage is None:
            return cls(newest_first, [], [], None)
        later, line, branches, other_runs = [], [], [], []
        for entry in newest_first:
            if tip.continues(entry):
                line.append(entry)
            elif not is_given and tip.was_continued_by(entry):
                later.append(entry)
            elif _is_same_run(entry, tip.lineage):
                branches.append(entry)
            else:
                other_runs.append(entry)
        return cls(later + line, branches, other_runs, tip)

    @property
    def entries(self) -> list[Entry]:
        """The line, then the other branches, then the other runs."""
        return [*self.line, *self.branches, *self.other_runs]

    def require_certain(self) -> None:
        """Raise if it cannot be told which line was trained last."""
        require_all_readable(self.entries)
        if self.tip is None or self.tip.lineage is None:
            return
        for entry in self.entries:
            if all(map(self.tip.lineage.knows, entry.runs)):
                continue
            if entry.status is Status.AMBIGUOUS:
                raise CheckpointError(entry.problem)
            raise CheckpointError(
                f"{self.tip.name} and {entry.name} come from different runs, and neither was saved beside the other, "
                "so there is no newest checkpoint. Give the path of the one that you want, or move the other run's "
                "checkpoints out of the output folder on every node."
            )

    def on_line_at(self, number: int | None) -> Entry | None:
        """Return the newest checkpoint on the line that has this number and has weights."""
        return next((entry for entry in self.line if entry.number == number and entry.has_weights), None)


def _is_same_run(entry: Entry, lineage: Lineage) -> bool:
    if entry.lineage is None:
        return lineage.base is not None
    return entry.lineage.run == lineage.run
