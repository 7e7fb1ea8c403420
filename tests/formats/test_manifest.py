import contextlib
import json
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer_fsdp_fix import CheckpointError
from trainer_fsdp_fix.formats import manifest, tensor_table
from trainer_fsdp_fix.formats.filenames import MANIFEST
from trainer_fsdp_fix.formats.lineage import Lineage
from trainer_fsdp_fix.formats.manifest import FileRecord, Manifest, Placement
from trainer_fsdp_fix.formats.stored_tensor import Extent, StoredTensor
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.series import ShardSeries
from trainer_fsdp_fix.sharding.shard import TensorKey, TensorSpec
from trainer_fsdp_fix.sharding.tile import Tile
from trainer_fsdp_fix.storage.checksum import Digest

RECORD = FileRecord(Digest(10, ("0" * 16,)), Placement.ANY, ("node-a",))
TENSOR = StoredTensor(
    TensorSpec(torch.bfloat16, (2, 3)), (Extent(ShardSeries(Region(0, 3), range(2)), "rank-*.safetensors", "w"),)
)
TILED = StoredTensor(
    TensorSpec(torch.float32, (2, 4)),
    (Extent(ShardSeries(Region(0, 4), range(0, 4, 2)), "rank-*.safetensors", "t"),),
    tiles=(Tile(4, (Region(0, 1), Region(2, 3))), Tile(4, (Region(1, 2), Region(3, 4)))),
)
TENSORS = {TensorKey("model", "w"): TENSOR, TensorKey("model", "t"): TILED}
FILES = {f"rank-0000{rank}.safetensors": RECORD for rank in range(3)}
INFO = {"step": 3, "ranks": 4, "ranks_per_batch": 2, "owners": ["model"], "retention": {"limit": 2, "metric": "loss"}}
LINEAGE = Lineage("b" * 16, "c" * 16, 2, 5, "d" * 16, {"e" * 16: 4}, None, ("f" * 16,), 3)
GOOD = Manifest("a" * 16, 1.5, INFO, FILES, TENSORS, lineage=LINEAGE, finite=True)
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=6)
    | st.sampled_from(["..", "/x", 1 << 62]),
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=6,
)


def document():
    return {name: value for name, value in json.loads(manifest.encode(GOOD)).items() if name != "checksum"}


def sealed(content):
    return json.dumps({**content, "checksum": manifest.checksum(content)}).encode()


def test_round_trip_even_when_pretty_printed():
    assert manifest.decode(json.dumps(json.loads(manifest.encode(GOOD)), indent=2).encode()) == GOOD


def test_the_records_of_a_strided_tensor_always_have_a_step():
    extents = (Extent(ShardSeries(Region(0, 4), range(2)), "rank-*.safetensors", "t"),)
    table = tensor_table.encode(TENSORS | {TensorKey("model", "t"): TILED._replace(extents=extents)})
    assert [tensor["ranges"][0][6:] for tensor in table] == [[], [1]]


@given(st.data())
def test_no_changed_byte_goes_unnoticed(data):
    text = bytearray(manifest.encode(GOOD))
    text[data.draw(st.integers(0, len(text) - 1))] = data.draw(st.integers(0, 255))
    with contextlib.suppress(CheckpointError):
        assert manifest.decode(bytes(text)) == GOOD


@settings(max_examples=500)
@given(st.data())
def test_any_value_anywhere_is_refused_or_harmless(data):
    content = parent = document()
    while True:
        key = data.draw(st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent))))
        if not (isinstance(parent[key], dict | list) and parent[key] and data.draw(st.integers(0, 3))):
            break
        parent = parent[key]
    parent[key] = data.draw(JSON)
    with contextlib.suppress(CheckpointError):
        parsed = manifest.decode(sealed(content))
        assert parsed.files_of("model") <= parsed.files.keys()
        assert parsed.info.get("ranks", 1) >= 1
        assert all(isinstance(owner, str) for owner in parsed.info.get("owners", ()))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tiles": [[[0, 3]], [[2, 4]]]}, "do not cover it once"),
        ({"tiles": [[[0, 2]]]}, "do not cover it once"),
        ({"tiles": [[[2, 3], [0, 1]], [[1, 2], [3, 4]]]}, "do not cover it once"),
        ({"row_length": 3}, "do not cover it once"),
        ({"tiles": []}, "no tiles"),
        ({"tiles": [[[0, 1]] * 65]}, "too many"),
    ],
)
def test_tiles_that_do_not_make_the_tensor(changes, message):
    content = document()
    content["tensors"][1] |= changes
    with pytest.raises(CheckpointError, match=message):
        manifest.decode(sealed(content))


@pytest.mark.parametrize("path", ["../secret", "/etc/passwd", "a/../../b", "", "a\0b"])
def test_paths_outside_the_folder(path):
    content = document()
    content["files"][path] = content["files"]["rank-00000.safetensors"]
    with pytest.raises(CheckpointError, match="points outside"):
        manifest.decode(sealed(content))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b'{"format": 99}', "format 99.*Upgrade"),
        (b"[" * 100_000, "malformed"),
        (b"\xff\xfe\x00", "malformed"),
        (b"", "malformed"),
    ],
    ids=["newer", "deep", "binary", "empty"],
)
def test_refusals(tmp_path, text, message):
    (tmp_path / MANIFEST).write_bytes(text)
    with pytest.raises(CheckpointError, match=message):
        manifest.read(tmp_path)


def test_an_oversized_manifest_or_a_pipe_is_not_even_read(tmp_path):
    path = tmp_path / MANIFEST
    path.touch()
    os.truncate(path, 1 << 40)
    with pytest.raises(CheckpointError, match="no manifest has more than"):
        manifest.read(tmp_path)
    path.unlink()
    os.mkfifo(path)
    with pytest.raises(CheckpointError, match="not a regular file"):
        manifest.read(tmp_path)


def test_the_summary_is_read_without_the_tensors(tmp_path):
    manifest.write(GOOD, tmp_path)
    summary, (first, second) = manifest.read_summary(tmp_path), (tmp_path / MANIFEST).read_bytes().splitlines()
    assert (summary.lineage, summary.files) == (GOOD.lineage, GOOD.files)
    (tmp_path / MANIFEST).write_text(json.dumps(json.loads(first + second), indent=2))
    assert manifest.read_summary(tmp_path) == summary
    (tmp_path / MANIFEST).write_bytes(first + b"\nnever parsed}\n")
    assert manifest.read_summary(tmp_path) == summary
    (tmp_path / MANIFEST).write_bytes(first.replace(b'"step": 3', b'"step": 4') + b"\n" + second + b"\n")
    with pytest.raises(CheckpointError, match="checksum"):
        manifest.read_summary(tmp_path)


@pytest.mark.parametrize("item", [b"[],", b"{},", b"0,"])
def test_a_manifest_of_millions_of_values_is_refused_unparsed(tmp_path, monkeypatch, item):
    (tmp_path / MANIFEST).write_bytes(b'{"format": 2, "tensors": [' + item * 20_000_000 + b"0]}")
    monkeypatch.delattr(json, "loads")
    for read in (manifest.read, manifest.read_summary):
        with pytest.raises(CheckpointError, match="more values than any manifest"):
            read(tmp_path)


def test_no_manifest_is_written_that_would_be_refused(monkeypatch):
    monkeypatch.setattr(manifest, "MAX_MARKS", 20)
    with pytest.raises(CheckpointError, match="too many for a manifest"):
        manifest.encode(GOOD)
