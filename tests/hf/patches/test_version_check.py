"""The start-up check of the installed libraries."""

import pytest

from tests.support.ranks import run
from trainer_fsdp_fix import UnsupportedSetupError
from trainer_fsdp_fix.hf.patches import version_check


@pytest.mark.core
def test_the_private_parts_that_we_need_are_there():
    assert run(version_check.check.__wrapped__, 1) == [None]


@pytest.mark.parametrize(
    ("table", "change", "message"),
    [
        ("SUPPORTED", {"torch": ">=99"}, "pip install 'torch>=99'"),
        ("PRIVATE_PARTS", {"transformers": ["Trainer._moved"]}, "no longer has transformers.Trainer._moved"),
    ],
)
def test_an_unsupported_stack(monkeypatch, table, change, message):
    monkeypatch.setattr(version_check, table, change)
    with pytest.raises(UnsupportedSetupError, match=message):
        version_check.check.__wrapped__()
