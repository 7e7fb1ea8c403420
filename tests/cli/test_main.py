"""The command line's entry point."""

import sys

from tests.support.commands import call


def test_help_imports_nothing_slow():
    script = """
import sys
from trainer_fsdp_fix.cli.main import commands
commands.main(["export", "-h"], standalone_mode=False)
assert "torch" not in sys.modules
"""
    assert "--resumable" in call([sys.executable, "-c", script])
