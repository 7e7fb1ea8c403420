"""The start-up check of the installed libraries."""

import importlib.metadata

import pytest
import transformers.trainer

from tests.support.ranks import failure, run
from tests.support.training import make_trainer
from trainer_fsdp_fix import UnsupportedSetupError
from trainer_fsdp_fix.hf.patches import version_check


@pytest.mark.core
def test_the_installed_libraries_pass():
    assert run(version_check.check.__wrapped__, 1) == [None]


def test_an_unsupported_version_is_refused_with_the_remedy(monkeypatch):
    monkeypatch.setattr(version_check, "SUPPORTED", {"torch": ">=99"})
    with pytest.raises(UnsupportedSetupError, match="pip install 'torch>=99'"):
        version_check.check.__wrapped__()


def check_with_torch(version, monkeypatch):
    installed = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version if name == "torch" else installed(name))
    version_check.check.__wrapped__()


@pytest.mark.parametrize("version", ["2.6.0a0", "2.6.0a0+ecf3bae40a.nv25.1", "2.6.0.dev20241112+rocm6.2", "2.6.0rc1"])
def test_a_pre_release_counts_as_its_release(monkeypatch, version):
    check_with_torch(version, monkeypatch)


def test_a_pre_release_of_an_older_version_is_refused(monkeypatch):
    with pytest.raises(UnsupportedSetupError, match=r"torch 2\.5\.0a0\+872d972e41 is not supported"):
        check_with_torch("2.5.0a0+872d972e41", monkeypatch)


@pytest.mark.parametrize(
    ("holder", "name"), [(transformers.trainer, "unwrap_model"), (transformers.Trainer, "_load_scaler")]
)
def test_no_trainer_is_made_if_a_declared_attribute_has_gone(tmp_path, holder, name):
    def job():
        delattr(holder, name)
        version_check.check.cache_clear()
        make_trainer(tmp_path, "single")

    error = failure(job, 1)
    assert error.startswith("UnsupportedSetupError: transformers")
    assert f".{name}, which checkpoints rely on" in error
