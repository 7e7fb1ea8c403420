"""A manifest's `tensors`: the type and shape of each, and the files that hold its ranges. See docs/format.md."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from trainer_fsdp_fix.formats.json_values import count, relative_path, require, typed
from trainer_fsdp_fix.formats.safetensors_file import DTYPE_NAMES, DTYPES
from trainer_fsdp_fix.formats.stored_tensor import Extent, StoredTensor, extents_cover
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.series import ShardSeries
from trainer_fsdp_fix.sharding.shard import TensorKey, TensorSpec
from trainer_fsdp_fix.sharding.tile import Tile, is_tiling

# What the file calls the fields of a `TensorKey`.
_KEY_FIELDS = ("owner", "name", "slot")
_MAX_DIMENSIONS = 64
_MAX_TILES = 1024
_MAX_COLUMN_RANGES = 64


def encode(tensors: Mapping[TensorKey, StoredTensor]) -> list[dict[str, Any]]:
    """Return the table as plain data."""
    return [
        {
            **dict(zip(_KEY_FIELDS, key, strict=True)),
            "dtype": DTYPE_NAMES[tensor.spec.dtype],
            "shape": tensor.spec.shape,
            **_encode_tiles(tensor.tiles),
            "ranges": [_encode_extent(extent, is_tiled=bool(tensor.tiles)) for extent in tensor.extents],
        }
        for key, tensor in tensors.items()
    ]


def decode(table: Any, files: Collection[str]) -> dict[TensorKey, StoredTensor]:
    """Check and convert a table whose tensors must all lie in `files`. Raises as the checks in `json_values` do."""
    tensors = dict(_decode_tensor(entry) for entry in typed(table, list))
    require(len(tensors) == len(table), "a tensor is listed twice")
    _check_files_are_listed(tensors.values(), files)
    return tensors


def can_store(tiles: Sequence[Tile]) -> bool:
    """Return whether the tiles of a tensor are within the format's limits."""
    return len(tiles) <= _MAX_TILES and all(len(tile.columns) <= _MAX_COLUMN_RANGES for tile in tiles)


def _encode_extent(extent: Extent, *, is_tiled: bool) -> list[int | str]:
    """Return what docs/format.md calls a range: `[start, length, repeat, first, file, entry]`, and any `step`."""
    first, ranks = extent.series
    fields: list[int | str] = [first.start, first.numel, len(ranks), ranks.start, extent.file, extent.entry]
    if ranks.step > 1 and len(ranks) > 1:
        fields.append(ranks.step)
    elif is_tiled:  # A reader that knows no tiles then refuses the record, instead of taking it as row-major.
        fields.append(1)
    return fields


def _encode_tiles(tiles: Sequence[Tile]) -> dict[str, Any]:
    return {"row_length": tiles[0].row_length, "tiles": [tile.columns for tile in tiles]} if tiles else {}


def _decode_tiles(entry: Any, key: TensorKey, spec: TensorSpec) -> tuple[Tile, ...]:
    if "tiles" not in entry:
        return ()
    tiles = tuple(
        Tile(count(entry["row_length"]), tuple(Region(count(start), count(stop)) for start, stop in typed(one, list)))
        for one in typed(entry["tiles"], list)
    )
    require(tiles and can_store(tiles), f"{key} has no tiles, or too many")
    require(is_tiling(tiles, spec.numel), f"the tiles of {key} do not cover it once")
    return tiles


def _decode_tensor(entry: Any) -> tuple[TensorKey, StoredTensor]:
    key = TensorKey(*(typed(entry[field], str) for field in _KEY_FIELDS))
    require(len(typed(entry["shape"], list)) <= _MAX_DIMENSIONS, f"{key} has too many dimensions")
    spec = TensorSpec(DTYPES[entry["dtype"]], tuple(count(length) for length in entry["shape"]))
    extents = []
    for start, length, repeat, first_rank, file, name, *rest in typed(entry["ranges"], list):
        (step,) = rest or [1]  # The step is optional. Any further field raises `ValueError`.
        require(count(length) and count(repeat) and count(step), f"{key} has an empty range")
        series = ShardSeries(
            Region.at(count(start), length), range(count(first_rank), first_rank + repeat * step, step)
        )
        extents.append(Extent(series, relative_path(file), typed(name, str)))
    require(extents_cover(extents, spec), f"the ranges of {key} do not cover it once")
    return key, StoredTensor(spec, tuple(extents), tiles=_decode_tiles(entry, key, spec))


def _check_files_are_listed(tensors: Iterable[StoredTensor], records: Collection[str]) -> None:
    for extent in one_for_each_file(extent for tensor in tensors for extent in tensor.extents):
        # Compare the counts first: a damaged range may claim billions of ranks.
        listed = len(extent.series.ranks) <= len(records) and all(path in records for path in extent.paths())
        require(listed, f"{extent.file!r} is not among its files")


def one_for_each_file(extents: Iterable[Extent]) -> list[Extent]:
    """Return one extent for each distinct set of files, since thousands of tensors lie in the same ones."""
    return list({(extent.file, extent.series.ranks): extent for extent in extents}.values())
