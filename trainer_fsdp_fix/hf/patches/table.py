"""Writes the tables of `docs/patches.md` from the declarations.

Run `python -m trainer_fsdp_fix.hf.patches.table docs/patches.md` after changing one.
"""

import itertools
import sys
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from trainer_fsdp_fix.hf.patches import registry
from trainer_fsdp_fix.hf.patches.declaration import Declaration, Patch, SideEffect, Versions

MARKER = "<!-- Everything below is generated from the declarations. -->"


class _Row(NamedTuple):
    """The cells of a row. `holder` is the class or module that the row's attributes belong to."""

    holder: str | None
    reason: str
    versions: str
    lifetime: str | None


def updated(page: str) -> str:
    """Return the text of a page with all that follows `MARKER` replaced by the current tables."""
    introduction = page[: page.index(MARKER)]
    return "\n\n".join([introduction + MARKER, *map(_section, registry.GROUPS)]) + "\n"


def _section(group: registry.Group) -> str:
    rows = []
    for row, alike in itertools.groupby(group.declarations, key=_row):  # Neighbours that differ only by name share one.
        cells = [_targets(row.holder, list(alike)), row.reason, row.versions]
        if row.lifetime is not None:
            cells.append(row.lifetime)
        rows.append(cells)
    header = ["Target", "What and why", "Versions", "Lasts for"][: len(rows[0])]
    lines = [f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows)]
    checked = " Checked at start-up." if group.checked_at_startup else ""
    return f"## {group.title}\n\n{group.when}{checked}\n\n" + "\n".join(lines)


def _row(declaration: Declaration) -> _Row:
    if isinstance(declaration, SideEffect):
        return _Row(None, declaration.reason, "all", declaration.lifetime.value)
    holder = declaration.target.replace(":", ".").rpartition(".")[0]
    lifetime = declaration.lifetime.value if isinstance(declaration, Patch) else None
    return _Row(holder, declaration.reason, _versions(declaration.versions), lifetime)


def _targets(holder: str | None, declarations: list[Declaration]) -> str:
    names = []
    for declaration in declarations:
        if isinstance(declaration, SideEffect):
            names.append(declaration.target)
        elif declaration.per_instance:
            names.append(f"`{declaration.name}`†")
        else:
            names.append(f"`{declaration.name}`")
    return ", ".join(names) if holder is None else f"{', '.join(names)} of `{holder}`"


def _versions(versions: Versions | None) -> str:
    if versions is None:
        return "all"
    words = [versions.package]
    if versions.since is not None:
        words.append(f"from {Version(versions.since).base_version}")
    if versions.before is not None:
        words.append(f"before {Version(versions.before).base_version}")
    return " ".join(words)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(updated(path.read_text(encoding="utf-8")), encoding="utf-8")
