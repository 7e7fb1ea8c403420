"""Naming, publishing and deleting folders on one disk."""

import os
import random

import pytest

from trainer_fsdp_fix.storage import folders
from trainer_fsdp_fix.storage.folders import Purpose

SAVE_ID = "0123456789abcdef"


def make(folder, contents):
    for name, text in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def contents_of(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_hidden_names_are_found_by_purpose_and_a_users_are_not(tmp_path):
    for purpose in Purpose:
        folders.hidden(tmp_path, purpose, SAVE_ID).mkdir()
    make(tmp_path, {".fsdp_safe-staging-notes": "", f".fsdp_safe-staging-{SAVE_ID}.bak": ""})
    assert folders.hidden_in(tmp_path, Purpose.SAVE) == {SAVE_ID: tmp_path / f".fsdp_safe-staging-{SAVE_ID}"}


def test_ids_leave_the_scripts_generator_alone():
    state = random.getstate()
    assert folders.new_id() != folders.new_id()
    assert random.getstate() == state


def test_a_folder_is_replaced_only_by_way_of_the_trash(tmp_path):
    target, new = make(tmp_path / "checkpoint-1", {"file": "old"}), make(tmp_path / "new", {"file": "new"})
    with pytest.raises(OSError, match=r"not empty|exists"):
        folders.publish(new, target)
    trash = folders.move_to_trash(target, tmp_path)
    folders.publish(new, target)
    assert (contents_of(trash), contents_of(target)) == ({"file": "old"}, {"file": "new"})
    assert list(folders.hidden_in(tmp_path, Purpose.TRASH).values()) == [trash]
    folders.remove(trash)
    assert list(tmp_path.iterdir()) == [target]


def test_a_merge_keeps_other_files_and_moves_the_index_last_even_after_a_failure(tmp_path):
    new = {"index": "new", "sub/weights": "new", "weights": "new"}
    temp_dir = make(tmp_path / "temp", new)
    target = make(tmp_path / "target", {"index": "old", "stale": "old", "notes": "mine", "weights/in-the-way": ""})
    with pytest.raises(IsADirectoryError):
        folders.merge(temp_dir, target, last=["index"], obsolete=["stale"])
    assert (target / "index").read_text() == "old"
    folders.remove(target / "weights")
    folders.merge(temp_dir, target, last=["index"], obsolete=["stale"])
    assert contents_of(target) == new | {"notes": "mine"}


def test_removing_a_link_leaves_what_it_points_to(tmp_path):
    (tmp_path / "link").symlink_to(make(tmp_path / "real", {"file": "data"}))
    folders.remove(tmp_path / "link")
    folders.remove(tmp_path / "absent")
    assert (os.listdir(tmp_path), contents_of(tmp_path)) == (["real"], {"real/file": "data"})


def test_the_hidden_folder_goes_with_the_last_temporary_directory_in_it(tmp_path):
    hidden = make(folders.hidden(tmp_path, Purpose.SAVE, SAVE_ID), {"first/file": "", "second/file": ""})
    folders.discard(hidden / "first")
    assert contents_of(tmp_path) == {f"{hidden.name}/second/file": ""}
    folders.discard(hidden / "second")
    assert os.listdir(tmp_path) == []
