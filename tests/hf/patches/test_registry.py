"""The declarations, compared with the installed libraries and with the docs."""

import pkgutil

import pytest
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from tests.support.commands import ROOT
from tests.support.ranks import run
from tests.support.training import make_trainer
from trainer_fsdp_fix.hf import patches
from trainer_fsdp_fix.hf.patches import lm_eval, private_attributes, registry, table, trl_rollouts
from trainer_fsdp_fix.hf.patches.declaration import UpstreamAttribute, check_all, declared_in

DECLARED = [declaration for group in registry.GROUPS for declaration in group.declarations]
ATTRIBUTES = [one for one in DECLARED if isinstance(one, UpstreamAttribute)]


def test_every_declaration_is_registered():
    for module in pkgutil.iter_modules(patches.__path__, f"{patches.__name__}."):
        assert [one for one in declared_in(module.name) if one not in DECLARED] == []


def test_the_docs_have_the_current_tables():
    page = (ROOT / "docs/patches.md").read_text(encoding="utf-8")
    assert page == table.updated(page), "Run: python -m trainer_fsdp_fix.hf.patches.table docs/patches.md"
    assert [one.target for one in ATTRIBUTES if f"`{one.name}`" not in page] == []


@pytest.mark.core
def test_every_target_exists():
    # TRL and the harness need a newer transformers than the oldest. Their patches and Axolotl's have other tests.
    ours = [one for one in ATTRIBUTES if not one.module.startswith(("trl", "lm_eval", "axolotl"))]
    assert run(lambda: check_all(ours), 1) == [None]


def live_objects(trainer):
    """Yield the objects that have the attributes which exist on instances only."""
    yield from (trainer, trainer.accelerator, trainer.accelerator.state, *trainer.model_wrapped.parameters())
    yield from (trainer.args, trainer.model_wrapped)
    yield trainer.callback_handler.train_dataloader.base_dataloader
    for module in trainer.model_wrapped.modules():
        if isinstance(module, FullyShardedDataParallel):
            yield from (module, module._handle.flat_param)
        elif isinstance(module, FSDPModule) and (group := module._get_fsdp_state()._fsdp_param_group):
            yield from group.fsdp_params


@pytest.mark.core
@pytest.mark.training
def test_every_attribute_of_instances_exists_on_a_live_one(tmp_path):
    elsewhere = [*declared_in(lm_eval.__name__), *declared_in(trl_rollouts.__name__)]  # In the integration tests.
    elsewhere += private_attributes.TRACKERS  # In test_trackers.py.
    wanted = [one for one in ATTRIBUTES if one.per_instance and one.is_needed() and one not in elsewhere]

    def found_under(backend):
        trainer = make_trainer(tmp_path, backend, max_steps=1, save_strategy="no")
        trainer.train()
        objects = list(live_objects(trainer))

        def is_found(one):
            kind = pkgutil.resolve_name(one.target.removesuffix(f".{one.name}"))
            return any(isinstance(live, kind) and hasattr(live, one.name) for live in objects)

        return {one.target for one in wanted if is_found(one)}

    found = set().union(*(run(lambda name=name: found_under(name))[0] for name in ("fsdp1", "fsdp2", "zero2")))
    assert {one.target for one in wanted} - found == set()
