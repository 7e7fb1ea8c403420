"""Taking the tensors out of an object, through a file and back."""

import types

import torch

from trainer_fsdp_fix.formats import placeholders, safe_pickle


def through_a_file(value, folder):
    rest, tensors = placeholders.split(value)
    safe_pickle.save(rest, folder / "rest.pt", "the rest", {"types"})

    def fill(empty):
        for name, tensor in empty.items():
            tensor.copy_(tensors[name])

    return placeholders.join(safe_pickle.load(folder / "rest.pt", {"types"}), torch.device("cpu"), fill), tensors


def test_tensors_come_back_from_any_container_with_their_strides_and_ties(tmp_path):
    table, columns, codes = torch.rand(4), torch.rand(3, 5).t()[:2], torch.arange(6, dtype=torch.uint8)
    value = {"first": [table, (codes,)], "object": types.SimpleNamespace(table=table, columns=columns), "step": 3}
    loaded, tensors = through_a_file(value, tmp_path)
    assert list(map(id, tensors.values())) == list(map(id, [table, codes, columns]))
    torch.testing.assert_close(loaded["first"], value["first"], rtol=0, atol=0)
    assert loaded["object"].table is loaded["first"][0]
    assert torch.equal(loaded["object"].columns, columns)
    assert loaded["object"].columns.stride() == columns.stride()
    assert loaded["step"] == 3


def test_tensors_that_are_more_than_their_values_stay_in_the_pickle(tmp_path):
    flat = torch.rand(6)
    value = [flat, flat[2:], torch.eye(3).to_sparse(), torch.rand(1).expand(3), torch.rand(2, requires_grad=True)]
    loaded, tensors = through_a_file(value, tmp_path)
    assert not tensors
    torch.testing.assert_close(loaded, value, rtol=0, atol=0)
    loaded[0].zero_()
    assert not loaded[1].any()


class Rebuilds:
    def __setstate__(self, state):
        self.matrix = state["matrix"].clone()


def test_an_object_that_restores_itself_never_sees_a_placeholder():
    value = Rebuilds()
    value.matrix = torch.rand(2, 2)
    assert placeholders.split([value]) == ([value], {})
