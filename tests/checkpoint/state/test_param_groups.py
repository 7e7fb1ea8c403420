"""Matching live parameter groups with saved ones."""

import pytest

from trainer_fsdp_fix.checkpoint.optimizer_metadata import SavedGroup
from trainer_fsdp_fix.checkpoint.state.param_groups import match_groups, regrouped

SAVED = [SavedGroup(["a", "b", "c"], {}), SavedGroup(["d", "e"], {})]


@pytest.mark.parametrize(
    ("live", "matches"),
    [
        ([["a", "b", "c"], ["d", "e"]], [0, 1]),
        ([["e", "d"], ["c"]], [1, 0]),
        ([["a", "d", "e"], ["b", "c"]], [1, 0]),
        ([["a"], []], [0, 1]),
        ([["d"], ["a"], ["new"]], [1, 0, 0]),
    ],
    ids=["same", "swapped", "by majority", "empty group keeps its place", "new group"],
)
def test_matches(live, matches):
    assert match_groups(live, SAVED) == matches


def test_a_schedulers_lists_follow_the_groups_in_nested_schedulers_too():
    state = {"base_lrs": [1, 2], "milestones": [5, 9], "_schedulers": [{"_last_lr": [3, 4]}]}
    expected = {"base_lrs": [2, 1, 1], "milestones": [5, 9], "_schedulers": [{"_last_lr": [4, 3, 3]}]}
    assert regrouped(state, [1, 0, 0]) == expected
    assert state["base_lrs"] == [1, 2]
