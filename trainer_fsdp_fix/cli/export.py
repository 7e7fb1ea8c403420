"""`export`: writes a model that plain transformers loads, from any checkpoint."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

import bitmath
import click

from trainer_fsdp_fix.cli.output import MisuseError, echo, json_option, plain_errors, print_json, warn
from trainer_fsdp_fix.cli.places import places_argument, refuse_url
from trainer_fsdp_fix.messages import readable_size

if TYPE_CHECKING:
    from trainer_fsdp_fix.tools.discovery import Place


def _to_folder(_context: click.Context, _parameter: click.Parameter, value: str) -> Path:
    refuse_url(
        value,
        "export writes to a folder, and OUT is a URL. Export to a folder and upload that with the store's own tool, "
        "or put the whole checkpoint there with trainer-fsdp-fix copy.",
    )
    return Path(value).expanduser().resolve()


@click.command()
@places_argument()
@click.argument("out", type=click.Path(), callback=_to_folder)
@click.option(
    "--base", metavar="MODEL", help="A Hub name or folder with the config and tokenizer, if they are missing."
)
@click.option("--dtype", metavar="TYPE", help="bf16, fp16 or fp32. By default, as stored.")
@click.option("--max-shard-size", default="5GB", show_default=True)
@click.option("--resumable", is_flag=True, help="Add what stock Trainer needs to resume in one process.")
@click.option("--best", is_flag=True, help="From an output folder, take the best checkpoint and not the newest.")
@click.option("--merge-lora", is_flag=True, help="Write the base model with the LoRA adapter merged into it.")
@json_option
def export(
    folders: "tuple[Place, ...]",
    out: Path,
    base: str | None,
    dtype: str | None,
    max_shard_size: str,
    resumable: bool,
    best: bool,
    merge_lora: bool,
    as_json: bool,
) -> None:
    """Write the model in a checkpoint to OUT, in the Hub's layout. From an output folder, the newest good one is taken.

    FOLDERS are a checkpoint or an output folder, one of those from each node, or the URL of one.
    """
    from trainer_fsdp_fix.config import parse_dtype

    refuse_url(base, "--base takes a Hub name or a folder, and no URL.")
    limit = _parse_size(max_shard_size)
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise MisuseError(f"{out} exists already. Name a new folder: export overwrites nothing.")
    if resumable and dtype:
        raise MisuseError("--resumable keeps the precision of the run. Leave out --dtype.")
    try:
        precision = parse_dtype(dtype)
    except ValueError as error:
        raise MisuseError(f"--dtype must be bf16, fp16 or fp32, not {dtype}.") from error

    from trainer_fsdp_fix.tools import export as tool

    options = tool.ExportOptions(base, precision, limit, resumable, merge_lora)
    with plain_errors():
        report = tool.export(folders, out, options, best=best)
    warn(f"{problem} The older {report.checkpoint} is exported instead." for problem in report.skipped)
    if as_json:
        print_json(report._asdict())
        return
    origin = report.checkpoint if report.source == report.checkpoint else f"{report.source} in {report.checkpoint}"
    echo(f"Wrote {out} ({readable_size(report.size)}) from {origin}.")
    for note in report.notes:
        echo(f"Note: {note}")


def _parse_size(text: str) -> int:
    with contextlib.suppress(ValueError, OverflowError):
        if (size := int(bitmath.parse_string(text.strip(), system=bitmath.SI, strict=False).bytes)) > 0:
            return size
    raise MisuseError(f"--max-shard-size must be a size such as 500MB or 5GB, not {text}.")
