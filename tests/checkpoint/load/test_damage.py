"""Resuming from checkpoints with damaged files."""

import shutil

import pytest

from tests.support.faults import DAMAGES, flip_a_byte
from tests.support.ranks import failure, run
from tests.support.training import assert_same, names_in, reference, train, trained

pytestmark = pytest.mark.training


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, reference(folder, "fsdp2", save_steps=2)


@pytest.fixture
def out(tmp_path, saved):
    """Holds checkpoint-2 and checkpoint-4."""
    return shutil.copytree(saved[0], tmp_path / "out", ignore=shutil.ignore_patterns("checkpoint-6"))


@pytest.mark.parametrize(
    ("path", "damage"),
    [
        ("model.safetensors", "flip"),
        ("optimizer/rank-00001.safetensors", "truncate"),
        ("rng/rank-00001.pt", "delete"),
        ("fsdp_safe.json", "flip"),
        ("fsdp_safe.json", "delete"),
    ],
)
def test_damage_is_named_passed_over_and_kept(out, saved, path, damage):
    DAMAGES[damage](out / "checkpoint-4" / path)
    error = failure(lambda: train(out, "fsdp2", resume=out / "checkpoint-4"))
    assert error.startswith("DamagedCheckpointError")
    assert path in error
    assert "The newest good checkpoint is checkpoint-2" in error
    resumed = trained(out, "fsdp2", resume=True, save_steps=2, save_total_limit=2)
    assert_same(resumed, saved[1], resumed_at=2)
    assert any(path in text and "checkpoint-2" in text for text in resumed[0].warnings)
    assert [name[:20] for name in names_in(out)] == ["checkpoint-4", "checkpoint-6", "damaged-checkpoint-4"]


def test_a_damaged_file_is_taken_from_the_second_copy_and_mended(disks, saved):
    run(lambda: train(disks.here(), "fsdp2", stop=3), **disks.on(0, 1))
    paths = [disks[0] / "checkpoint-3/model.safetensors", disks[1] / "checkpoint-3/trainer_state.json"]
    good = [path.read_bytes() for path in paths]
    for path in paths:
        flip_a_byte(path)
    (disks[1] / "checkpoint-3/optimizer/rank-00001.safetensors").unlink()
    resumed = run(lambda: train(disks.here(), "fsdp2", resume=disks.here() / "checkpoint-3"), **disks.on(0, 1))
    assert_same(resumed, saved[1], resumed_at=3)
    assert [path.read_bytes() for path in paths] == good
