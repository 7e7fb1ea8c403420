"""Declaring and applying a patch."""

import sys
from types import ModuleType

import pytest

from trainer_fsdp_fix import UnsupportedSetupError
from trainer_fsdp_fix.hf.patches import scoped
from trainer_fsdp_fix.hf.patches.declaration import Lifetime, Patch, Versions


class Thing:
    def answer(self):
        return "upstream"


@pytest.fixture
def library(monkeypatch):
    module = ModuleType("library")
    vars(module).update(__version__="2.1.0", limit=1, Thing=Thing)
    monkeypatch.setitem(sys.modules, "library", module)
    return module


def patch(target, **options):
    return Patch(target, reason="For this test.", lifetime=Lifetime.BLOCK, **options)


def test_a_block_ends_with_the_old_value_even_if_it_raises(library):
    with pytest.raises(KeyError), patch("library:limit").replaced(2):
        assert library.limit == 2
        raise KeyError
    assert library.limit == 1


def test_a_method_is_replaced_on_one_instance_only(library):
    one, other = Thing(), Thing()
    with patch("library:Thing.answer").replaced(lambda: "ours", on=one):
        assert (one.answer(), other.answer()) == ("ours", "upstream")
    assert vars(one) == {}


@pytest.mark.parametrize("target", ["library:gone", "library:Thing.gone", "library:Gone.answer", "library.gone:limit"])
@pytest.mark.parametrize("use", [Patch.check, Patch.get, lambda one: one.set(2), lambda one: one.replaced(2)])
def test_a_target_that_has_gone_is_an_error(library, target, use):
    with pytest.raises(UnsupportedSetupError, match=rf"library 2\.1\.0 no longer has {target.replace(':', '.')}"):
        use(patch(target))


def test_a_patch_for_other_versions_does_nothing(library):
    for target in ("library:limit", "library:gone"):
        old = patch(target, versions=Versions("library", before="2.1"))
        old.check()
        old.set(2)
        with old.replaced(3):
            assert (library.limit, hasattr(library, "gone")) == (1, False)


@pytest.mark.parametrize(
    ("version", "inside"), [("1.9", False), ("2.0.dev0", True), ("2.10.1+cpu", True), ("3.0rc1", False), ("3", False)]
)
def test_versions(version, inside):
    assert (version in Versions("library", since="2.dev0", before="3.dev0")) == inside


def test_an_attribute_that_does_not_exist_cannot_be_replaced():
    with pytest.raises(AttributeError, match="no attribute 'gone'"), scoped.replaced(Thing(), "gone", 1):
        pass
