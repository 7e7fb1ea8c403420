"""The start-up check, which refuses libraries that this package cannot work with before any training is done."""

import functools
import importlib.metadata

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.hf.patches import registry
from trainer_fsdp_fix.hf.patches.declaration import check_all

SUPPORTED = {"torch": ">=2.6", "transformers": ">=4.57,<6", "accelerate": ">=1.10.1"}


@functools.cache
def check() -> None:
    """Check the installed libraries, once in a process.

    Raises:
        UnsupportedSetupError: A version is outside `SUPPORTED`, or an attribute that a trainer may need has gone.
    """
    for package, wanted in SUPPORTED.items():
        installed = importlib.metadata.version(package)
        # Vendors ship their builds as pre-releases, such as 2.6.0a0, which sorts before 2.6.
        if Version(installed).base_version not in SpecifierSet(wanted):
            raise UnsupportedSetupError(f"{package} {installed} is not supported. Run: pip install '{package}{wanted}'")
    for group in registry.GROUPS:
        if group.checked_at_startup:
            check_all(group.declarations)
