"""Whether the process that made a hidden folder still runs."""

import os

from tests.support.pause import Pause
from trainer_fsdp_fix.storage import owner


def test_a_folder_is_in_use_for_as_long_as_its_process_runs(tmp_path):
    pause = Pause(tmp_path)
    assert owner.is_in_use(tmp_path) is False
    _, meanwhile = pause.run(lambda: (owner.mark(tmp_path), pause.now()), lambda: owner.is_in_use(tmp_path), ranks=1)
    assert (meanwhile, owner.is_in_use(tmp_path)) == (True, False)


def test_another_process_with_the_same_id_is_not_the_owner(tmp_path):
    (tmp_path / owner.MARKER).write_text(f"{owner._machine()} {os.getppid()} 0.5")
    assert owner.is_in_use(tmp_path) is False


def test_nothing_is_known_of_an_owner_that_could_not_name_its_machine(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(owner, "_machine", lambda: (tmp_path / "absent").read_text())
        owner.mark(tmp_path)
    assert owner.is_in_use(tmp_path) is None
