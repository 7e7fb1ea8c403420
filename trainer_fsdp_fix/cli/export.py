"""`export`: a model that plain transformers loads, from any checkpoint."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import click

from trainer_fsdp_fix.cli.output import MisuseError, folders_argument, json_option, plain_errors, print_json
from trainer_fsdp_fix.messages import readable_size


@click.command()
@folders_argument
@click.argument("out", type=click.Path(path_type=Path))
@click.option(
    "--base", metavar="MODEL", help="A Hub name or folder with the config and tokenizer, if they are missing."
)
@click.option("--dtype", metavar="TYPE", help="bf16, fp16 or fp32. By default, as stored.")
@click.option("--max-shard-size", default="5GB", show_default=True)
@click.option("--resumable", is_flag=True, help="Add what stock Trainer needs to resume in one process.")
@json_option
def export(
    folders: tuple[Path, ...],
    out: Path,
    base: str | None,
    dtype: str | None,
    max_shard_size: str,
    resumable: bool,
    as_json: bool,
) -> None:
    """Write the model in a checkpoint to OUT, in the Hub's layout. From an output folder, the last whole one is taken.

    FOLDERS are a checkpoint or an output folder, or one of those from each node.
    """
    from trainer_fsdp_fix.config import parse_dtype

    out, limit = out.expanduser().resolve(), _bytes_in(max_shard_size)
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise MisuseError(f"{out} exists already. Name a new folder: export overwrites nothing.")
    if resumable and dtype:
        raise MisuseError("--resumable keeps the precision of the run. Leave out --dtype.")
    try:
        precision = parse_dtype(dtype)
    except ValueError as error:
        raise MisuseError(f"--dtype must be bf16, fp16 or fp32, not {dtype}.") from error

    from trainer_fsdp_fix.checkpoint.load import migration
    from trainer_fsdp_fix.tools import export_model, export_resumable, inspection
    from trainer_fsdp_fix.tools.config_shapes import examine

    with plain_errors():
        for name, sources in reversed(inspection.discover(folders).items()):
            found = examine(name, sources, checksums=True)
            if found.is_newer:
                raise MisuseError(found.problems[0])
            can_resume = found.can_read("optimizer") and not (found.half_written or found.bad_files)
            if found.can_read("model") and (can_resume or not resumable):
                break
            click.echo(
                f"{name} {'cannot be resumed' if found.can_read('model') else 'has no whole weights'}.", err=True
            )
        if any(out.is_relative_to(source.resolve()) for source in found.sources):
            raise MisuseError(f"{out} lies inside the checkpoint. Name a folder beside it.")
        with _staged(out) as folder:
            source, model = export_model.write_model(
                found, folder, base=base, dtype=precision, limit=limit, live_names=resumable
            )
            if resumable:
                export_resumable.write_training_state(found, model, folder)
    size = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
    notes = list(found.problems)
    if found.checkpoint and (doubt := migration.doubt_about(found.checkpoint)):
        notes.append(doubt)
    if not any(out.glob("*config.json")):
        notes.append(
            "There is no config, so the tensors keep their stored names. For a transformers model, pass --base."
        )
    if resumable and found.checkpoint and (batch := found.checkpoint.manifest.info.get("global_batch")):
        notes.append(f"Resume with a global batch of {batch}, using gradient_accumulation_steps.")
    if as_json:
        print_json({"checkpoint": found.name, "source": source, "out": out, "size": size, "notes": notes})
    else:
        provenance = found.name if source == found.name else f"{source} in {found.name}"
        click.echo(
            "\n".join([f"Wrote {out} ({readable_size(size)}) from {provenance}.", *(f"Note: {note}" for note in notes)])
        )


def _bytes_in(size: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])(I?))?B?", size.strip().upper())) or not float(
        match[1]
    ):
        raise MisuseError(f"--max-shard-size must be a size such as 500MB or 5GB, not {size}.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))


@contextlib.contextmanager
def _staged(out: Path) -> Iterator[Path]:
    from trainer_fsdp_fix.storage import files, folders

    scratch = folders.hidden(out.parent, folders.Purpose.EXPORT, folders.new_id())
    scratch.mkdir(parents=True)
    try:
        yield scratch
        for path in files.walk(scratch):
            files.sync(scratch / path)
        folders.publish(scratch, out)
    finally:
        folders.remove(scratch)
