"""Frozen weights are written once, and linked into later checkpoints."""

import os
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import models
from tests.support.faults import assert_all_whole, flip_a_byte
from tests.support.ranks import rank, run
from tests.support.training import At, assert_same, names_in, train, trained
from trainer_fsdp_fix.checkpoint.state import model_weights

pytestmark = pytest.mark.training


def mostly_frozen():
    model = models.llama().requires_grad_(False)
    model.model.layers[1].mlp.requires_grad_(True)
    return model


class TestFrozenWeights:
    FILE = "model-00002-of-00002.safetensors"

    @pytest.fixture(autouse=True)
    def any_size(self, monkeypatch):
        monkeypatch.setattr(model_weights, "MIN_FROZEN", 1)

    def inodes(self, root):
        return [(folder / self.FILE).stat().st_ino for folder in sorted(root.glob("checkpoint-*"))]

    @pytest.mark.parametrize(("backend", "async_save"), [("fsdp1", True), ("zero3", False)])
    def test_are_linked_on_every_node_and_outlive_the_first_checkpoint(self, disks, backend, async_save):
        options = {"model": mostly_frozen, "save_steps": 2, "save_total_limit": 2, "safe": {"async_save": async_save}}
        whole = run(lambda: train(disks.here(), backend, **options), **disks.on(0, 1))
        for index in (0, 1):
            assert names_in(disks[index]) == ["checkpoint-4", "checkpoint-6"]
            assert len(set(self.inodes(disks[index]))) == 1
        torch.testing.assert_close(
            models.logits_of(AutoModelForCausalLM.from_pretrained(disks[0] / "checkpoint-6")), whole[0].logits
        )
        resumed = run(
            lambda: train(disks.here(), backend, resume=disks.here() / "checkpoint-4", **options), **disks.on(0, 1)
        )
        assert_same(resumed, whole, resumed_at=4)

    def test_are_written_again_if_one_rank_changed_them(self, tmp_path):
        def edit(trainer):
            trainer.add_callback(At(5, lambda _: rank() and trainer.model.model.norm.weight.to_local().mul_(2)))

        whole = trained(tmp_path, "fsdp2", model=mostly_frozen, save_steps=2, before=edit)
        first, second, third = self.inodes(tmp_path)
        assert first == second != third
        torch.testing.assert_close(
            models.logits_of(AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-6")), whole[0].logits
        )

    def test_damage_is_not_handed_on(self, tmp_path):
        damage = At(5, lambda _: flip_a_byte(tmp_path / "checkpoint-3" / self.FILE))
        trained(tmp_path, "single", model=mostly_frozen, safe={"async_save": False}, given={"callbacks": [damage]})
        (tmp_path / "checkpoint-3").rename(tmp_path / "old")
        assert_all_whole(tmp_path)

    def test_blocking_saves_read_them_back_at_every_tenth_and_so_find_damage_that_leaves_no_stamp(self, tmp_path):
        def rot(_):
            file = tmp_path / "checkpoint-1" / self.FILE
            before = file.stat()
            flip_a_byte(file)
            os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

        options = {"safe": {"async_save": False}, "given": {"callbacks": [At(2, rot)]}, "max_steps": 11}
        trained(tmp_path, "single", model=mostly_frozen, save_steps=1, **options)
        links = [(tmp_path / f"checkpoint-{step}" / self.FILE).stat().st_nlink for step in (10, 11)]
        assert links == [10, 1]

    def test_are_copied_where_links_are_not_possible(self, tmp_path):
        def forbid(event, _):
            if event == "os.link":
                raise PermissionError

        trained(tmp_path, "single", model=mostly_frozen, before=lambda _: sys.addaudithook(forbid))
        assert len(set(self.inodes(tmp_path))) == 2
        assert_all_whole(tmp_path)
