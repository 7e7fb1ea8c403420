"""`inspect`: lists checkpoints and the state that each is in."""

from typing import TYPE_CHECKING, Any

import click

from trainer_fsdp_fix.cli.output import (
    echo,
    exit_status,
    json_option,
    plain_errors,
    print_json,
    print_list,
    print_table,
    warn,
)
from trainer_fsdp_fix.cli.places import places_argument
from trainer_fsdp_fix.messages import readable_size

if TYPE_CHECKING:
    from trainer_fsdp_fix.tools.discovery import Discovery, Place
    from trainer_fsdp_fix.tools.inspection import Found

_COLUMNS = ("checkpoint", "step", "kind", "backend", "ranks", "size", "best", "state", "run", "line", "kept")


@click.command()
@places_argument()
@json_option
@click.pass_context
def inspect(context: click.Context, folders: "tuple[Place, ...]", as_json: bool) -> None:
    """List the checkpoints in FOLDERS with their runs, say why each is kept, and explain the broken ones.

    FOLDERS are a checkpoint or an output folder, one of those from each node, or the URL of one.
    """
    from trainer_fsdp_fix.tools.config_shapes import examine
    from trainer_fsdp_fix.tools.discovery import Discovery

    with plain_errors():
        discovery = Discovery(folders)
        examined = (examine(candidate, checksums=False) for candidate in discovery.candidates.values())
        found = [one for one in examined if one]
        places = _places_in_history(discovery)
    warn(discovery.notes)
    rows = [_row(one) | places.get(one.name, {}) for one in found]
    if as_json:
        print_json(rows)
    else:
        _print_rows(rows)
    context.exit(exit_status([one for one in found if one.problems]))


def _print_rows(rows: list[dict[str, Any]]) -> None:
    """Print the table, then what is wrong with each broken checkpoint."""
    print_table(_COLUMNS, ([(row | _as_text(row))[column] for column in _COLUMNS] for row in rows))
    for row in rows:
        if row["problems"]:
            echo()
            print_list(f"{row['checkpoint']}:", [line for line in (*row["problems"], row["rescue"]) if line])


def _as_text(row: dict[str, Any]) -> dict[str, str | None]:
    """Return the cells of the table that differ from the values in `--json`."""
    return {
        "size": readable_size(row["size"]),
        "best": "*" if row["best"] else None,
        "state": row["state"] if row["finite"] else f"{row['state']}, not finite",
        "run": row["run"] and row["run"][:8],
        "kept": None if row["kept"] is None else ", ".join(row["kept"]) or "until the next pruning",
    }


def _places_in_history(discovery: "Discovery") -> dict[str, dict[str, Any]]:
    """Return for each checkpoint which line it is on, whether it is the best, and why it is kept."""
    from trainer_fsdp_fix.checkpoint.catalog.retention import decide

    history, retention = discovery.history, discovery.retention()
    best = history.on_line_at(retention.best)
    places: dict[str, dict[str, Any]] = {entry.name: {"best": entry is best} for entry in history.entries}
    if discovery.catalog:
        kept = decide(history, retention).kept
        lines = {"trained last": history.line, "other branch": history.branches, "other run": history.other_runs}
        for line, entries in lines.items():
            for entry in entries:
                places[entry.name] |= {"line": line, "kept": kept.get(entry.name, [])}
    return places


def _row(found: "Found") -> dict[str, Any]:
    """Return what is printed about one checkpoint, under the keys of `--json`."""
    info, lineage = found.source.info if found.source else None, found.entry.lineage
    can_advise = found.problems and found.state in ("damaged", "half-written")
    return {
        "checkpoint": found.name,
        "step": info.step if info and info.step is not None else found.trainer_state.get("global_step"),
        "kind": found.kind,
        "backend": info.backend if info else None,
        "ranks": info.ranks if info else None,
        "size": found.size,
        "best": False,
        "state": found.state,
        "finite": found.entry.finite,
        "run": lineage.run if lineage else None,
        "save": found.entry.save_id,
        "continues": lineage.parent if lineage else None,
        "line": None,
        "kept": None,
        "problems": found.problems,
        "rescue": _rescue_advice(found) if can_advise else None,
    }


def _rescue_advice(found: "Found") -> str:
    """Return what can still be recovered from a broken checkpoint, and how."""
    if found.is_unfinished_upload:
        return "If no upload is under way, the next run with this remote removes it, or the same copy finishes it."
    if found.contents and found.source is None:
        return "trainer-fsdp-fix export may rescue the weights, once you have downloaded the files to a folder."
    if found.contents and not found.can_read("model"):
        return "No whole weights are in it. Use an earlier checkpoint."
    if not found.can_read("model"):
        return "No whole weights are in it. Add the folders of any other nodes, or use an earlier checkpoint."
    assert found.source
    source = "" if found.source.has_manifest else f" in {found.source.weights('model').source}"
    state = "So is the optimizer's state." if found.can_read("optimizer") else "The optimizer's state is not there."
    return f"The weights are whole{source}: trainer-fsdp-fix export makes a model of them. {state}"
