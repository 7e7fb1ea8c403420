"""`inspect`: lists checkpoints and the state that each is in."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from trainer_fsdp_fix.cli.output import (
    exit_status,
    folders_argument,
    json_option,
    plain_errors,
    print_json,
    print_list,
    print_table,
)
from trainer_fsdp_fix.messages import readable_size

if TYPE_CHECKING:
    from trainer_fsdp_fix.tools.inspection import Found

_COLUMNS = ("checkpoint", "step", "kind", "backend", "ranks", "size", "best", "state")


@click.command()
@folders_argument
@json_option
@click.pass_context
def inspect(context: click.Context, folders: tuple[Path, ...], as_json: bool) -> None:
    """List the checkpoints in FOLDERS, and explain the broken ones. Reads no tensor; verify does.

    FOLDERS are a checkpoint or an output folder, or one of those from each node.
    """
    from trainer_fsdp_fix.tools import inspection
    from trainer_fsdp_fix.tools.config_shapes import examine

    with plain_errors():
        found = [examine(candidate, checksums=False) for candidate in inspection.discover(folders)]
    best = _name_of_best(found)
    rows = [_row(one, is_best=one.name == best) for one in found]
    if as_json:
        print_json(rows)
    else:
        _print_rows(rows)
    context.exit(exit_status([one for one in found if one.problems]))


def _print_rows(rows: list[dict[str, Any]]) -> None:
    """Print the table, then what is wrong with each broken checkpoint."""
    shown = [row | {"size": readable_size(row["size"]), "best": "*" if row["best"] else None} for row in rows]
    print_table(_COLUMNS, ([row[column] for column in _COLUMNS] for row in shown))
    for row in rows:
        if row["problems"]:
            print_list(f"\n{row['checkpoint']}:", [line for line in (*row["problems"], row["rescue"]) if line])


def _name_of_best(found: "list[Found]") -> str | None:
    """Return the name of the best checkpoint, according to the newest trainer state that can be read."""
    for one in reversed(found):
        if state := one.trainer_state:
            best = state.get("best_model_checkpoint")
            return Path(best).name if best else None
    return None


def _row(found: "Found", *, is_best: bool) -> dict[str, Any]:
    """Return what is printed about one checkpoint, under the keys of `--json`."""
    info = found.source.info if found.source else None
    return {
        "checkpoint": found.name,
        "step": info.step if info and info.step is not None else found.trainer_state.get("global_step"),
        "kind": found.kind,
        "backend": info.backend if info else None,
        "ranks": info.ranks if info else None,
        "size": sum(found.file_set.sizes.values()),
        "best": is_best,
        "state": _state(found),
        "problems": found.problems,
        "rescue": _rescue_advice(found) if found.problems and not (found.is_newer or found.is_scrambled) else None,
    }


def _state(found: "Found") -> str:
    if found.is_newer:
        return "newer format"
    if found.half_written:
        return "half-written"
    if found.problems:
        return "scrambled" if found.is_scrambled and not found.bad_files else "damaged"
    return "whole" if found.can_read("optimizer") else "weights only"


def _rescue_advice(found: "Found") -> str:
    """Return what can still be recovered from a broken checkpoint, and how."""
    if not found.can_read("model"):
        return "No whole weights are in it. Add the folders of any other nodes, or use an earlier checkpoint."
    assert found.source
    source = "" if found.source.has_manifest else f" in {found.source.weights('model').source}"
    state = "So is the optimizer's state." if found.can_read("optimizer") else "The optimizer's state is not there."
    return f"The weights are whole{source}: trainer-fsdp-fix export makes a model of them. {state}"
