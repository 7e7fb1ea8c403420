"""What each mode of publishing does with the files that the target holds already."""

import pytest

from trainer_fsdp_fix.checkpoint.lifecycle.publish import Mode, TempDir, unfinished_saves
from trainer_fsdp_fix.checkpoint.lifecycle.stale_files import Supersedes, stale_files
from trainer_fsdp_fix.storage import files
from trainer_fsdp_fix.storage.folders import Purpose, new_id

NUMBERED = {"model-00001-of-00001.safetensors", "model.safetensors.index.json"}
EARLIER = {"model.safetensors", "optimizer.pt", "config.json", "trainer_state.json", "notes.txt"}


def fill(folder, names, text):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize(
    ("mode", "kept"),
    [(Mode.REPLACE, {"notes.txt"}), (Mode.MERGE, EARLIER - {"model.safetensors"}), (Mode.ADD, EARLIER)],
)
def test_which_files_stay(tmp_path, mode, kept):
    target = fill(tmp_path / "target", EARLIER, "old")
    temp_dir = TempDir(target, mode, Purpose.SAVE, new_id())
    fill(temp_dir.path, NUMBERED, "new")
    temp_dir.publish(None)
    temp_dir.discard()
    contents = {path: (target / path).read_text() for path in files.walk(target)}
    assert contents == dict.fromkeys(kept, "old") | dict.fromkeys(NUMBERED, "new")


def test_creating_never_overwrites(tmp_path):
    temp_dir = TempDir(fill(tmp_path / "target", ["notes.txt"], "old"), Mode.CREATE, Purpose.EXPORT, new_id())
    fill(temp_dir.path, ["notes.txt"], "new")
    with pytest.raises(OSError, match="not empty"):
        temp_dir.publish(None)
    assert (tmp_path / "target/notes.txt").read_text() == "old"


@pytest.mark.parametrize("mode", [Mode.REPLACE, Mode.MERGE])
def test_a_temporary_directory_is_found_again_with_its_target_and_mode(tmp_path, mode):
    temp_dir = TempDir(tmp_path / "checkpoint-1", mode, Purpose.SAVE, new_id())
    temp_dir.path.mkdir(parents=True)
    assert unfinished_saves(tmp_path) + unfinished_saves(temp_dir.target) == [temp_dir]


@pytest.mark.parametrize(
    ("present", "new", "supersedes", "stale"),
    [
        (NUMBERED | {"model.py"}, {"model.safetensors"}, Supersedes.WEIGHTS, NUMBERED),
        ({"model.safetensors"}, {"adapter_model.safetensors"}, Supersedes.WEIGHTS, set()),
        (
            {"a/adapter_model.bin", "b/adapter_model.bin"},
            {"a/adapter_model.safetensors"},
            Supersedes.WEIGHTS,
            {"a/adapter_model.bin"},
        ),
        (EARLIER, {"model.safetensors"}, Supersedes.OUR_CHECKPOINT, set()),
        ({"config.json", "optimizer.pt"}, {"model.safetensors"}, Supersedes.ANY_CHECKPOINT, {"optimizer.pt"}),
    ],
    ids=["split model", "model under an adapter", "other adapter", "no manifest", "config of no finished checkpoint"],
)
def test_stale_files(tmp_path, present, new, supersedes, stale):
    assert stale_files(fill(tmp_path, present, "old"), new, supersedes, None) == stale
