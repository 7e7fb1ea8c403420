"""Folders in DeepSpeed's layout, cut here from whole tensors. tests/checkpoint/load has those of real engines."""

import enum

import pytest
import torch
from torch.nn.functional import pad

from tests.support.stored import assert_holds, file_set_of
from trainer_fsdp_fix import DamagedCheckpointError, UnsupportedSetupError
from trainer_fsdp_fix.formats.external.deepspeed_zero import read
from trainer_fsdp_fix.formats.stored_tensor import StoredTensor

FOLDER = "global_step4"
BUFFERS = [
    {"a.weight": torch.arange(15.0).view(3, 5), "b.weight": torch.arange(20.0, 28).view(4, 2)},
    {"a.bias": torch.tensor([30.0]), "b.bias": torch.arange(40.0, 44)},
]
OTHERS = {"frozen": torch.arange(5).bfloat16(), "count": torch.tensor([3])}


class Stage(enum.IntEnum):
    GRADIENTS = 2


def padded_chunks(tensor, ranks):
    flat = pad(tensor.flatten(), (0, -tensor.numel() % ranks))
    return [chunk.clone() for chunk in flat.view(ranks, len(flat) // ranks)]


def partitions(buffer, stage, ranks):
    if stage == 3:
        return [torch.cat(chunks) for chunks in zip(*(padded_chunks(t, ranks) for t in buffer.values()), strict=True)]
    return padded_chunks(torch.cat([tensor.flatten() for tensor in buffer.values()]), ranks)


def optimizer_file(buffers, stage, rank, ranks):
    masters = [partitions(buffer, stage, ranks)[rank] for buffer in buffers]
    inner = {
        "state": {index: {"step": torch.tensor(4.0), "exp_avg": -master} for index, master in enumerate(masters)},
        "param_groups": [{"lr": index, "params": [index]} for index in range(len(buffers))],
    }
    if stage == 3:
        return {"partition_count": ranks, "fp32_flat_groups": masters, "optimizer_state_dict": inner}
    # Stages 1 and 2 save the master weights without their padding, and the slots with it.
    sizes = [sum(tensor.numel() for tensor in buffer.values()) for buffer in buffers]
    masters = [master[: max(0, size - rank * len(master))] for master, size in zip(masters, sizes, strict=True)]
    return {
        "partition_count": [ranks] * len(buffers),
        "zero_stage": Stage.GRADIENTS if stage == 2 else stage,
        "single_partition_of_fp32_groups": masters,
        "group_paddings": [len(inner["state"][index]["exp_avg"]) - len(master) for index, master in enumerate(masters)],
        "base_optimizer_state": inner,
    }


def model_file(buffers, stage, rank, ranks):
    params = {name: tensor.bfloat16() for buffer in buffers for name, tensor in buffer.items()}
    params |= {"tied.weight": params["a.weight"], "frozen": OTHERS["frozen"]}
    if stage == 3:
        params = dict.fromkeys(params, torch.empty(0))
    return {
        "module": {**params, "count": OTHERS["count"]},
        "buffer_names": ["count"],
        "param_shapes": [{name: tensor.shape for name, tensor in buffer.items()} for buffer in buffers],
        "shared_params": {"tied.weight": "a.weight"},
        "frozen_param_shapes": {"frozen": OTHERS["frozen"].shape},
        "frozen_param_fragments": {"frozen": padded_chunks(OTHERS["frozen"], ranks)[rank]},
        "global_steps": 4,
        "lr_scheduler": {"last_epoch": 4},
    }


def optimizer_path(root, rank):
    return root / FOLDER / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def save(root, stage, ranks, buffers=BUFFERS):
    (root / FOLDER).mkdir()
    for rank in range(ranks):
        torch.save({"optimizer_state_dict": optimizer_file(buffers, stage, rank, ranks)}, optimizer_path(root, rank))
        prefix = f"zero_pp_rank_{rank}_" if stage == 3 else ""
        torch.save(model_file(buffers, stage, rank, ranks), root / FOLDER / f"{prefix}mp_rank_00_model_states.pt")
    return file_set_of(root)


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_partitions_make_whole_weights_and_slots(tmp_path, stage, ranks):
    saved, trained = read(save(tmp_path, stage, ranks), FOLDER), BUFFERS[0] | BUFFERS[1]
    assert (saved.stage, saved.ranks, saved.scheduler) == (stage, ranks, {"last_epoch": 4})
    assert_holds(tmp_path, saved.weights.tensors, trained | OTHERS)
    state = saved.optimizer.state
    assert_holds(tmp_path, {name: state[name]["exp_avg"] for name in state}, {name: -trained[name] for name in trained})
    assert [slots["step"] for slots in state.values()] == [4] * len(trained)
    assert saved.optimizer.groups == [{"lr": index, "params": list(buffer)} for index, buffer in enumerate(BUFFERS)]
    assert saved.optimizer.extra == {"engine": {"global_steps": 4}, "loss_scaler": {}}


@pytest.mark.parametrize("stage", [2, 3])
def test_a_parameter_without_elements(tmp_path, stage):
    buffer = {"empty": torch.empty(0, 3), **BUFFERS[0]}
    assert_holds(tmp_path, read(save(tmp_path, stage, 2, [buffer]), FOLDER).weights.tensors, buffer | OTHERS)


def test_a_slot_of_another_length_is_not_cut_like_the_weights(tmp_path):
    save(tmp_path, 2, 2)
    content = optimizer_file(BUFFERS, 2, 1, 2)
    content["base_optimizer_state"]["state"][0]["exp_avg"] = torch.ones(23)
    torch.save({"optimizer_state_dict": content}, optimizer_path(tmp_path, 1))
    state = read(file_set_of(tmp_path), FOLDER).optimizer.state
    assert [name for name in state if isinstance(state[name]["exp_avg"], StoredTensor)] == list(BUFFERS[1])


@pytest.mark.parametrize("rank", [0, 2])
def test_a_lost_rank_is_named(tmp_path, rank):
    save(tmp_path, 2, 3)
    optimizer_path(tmp_path, rank).unlink()
    with pytest.raises(DamagedCheckpointError, match=f"{optimizer_path(tmp_path, rank).name} is missing"):
        read(file_set_of(tmp_path), FOLDER)


@pytest.mark.parametrize(("entry", "kind"), [({"mp_world_size": 2}, "model"), ({"num_experts": [4]}, "expert")])
def test_parallelism_that_no_file_name_shows_is_refused(tmp_path, entry, kind):
    save(tmp_path, 2, 1)
    torch.save(model_file(BUFFERS, 2, 0, 1) | entry, tmp_path / FOLDER / "mp_rank_00_model_states.pt")
    with pytest.raises(UnsupportedSetupError, match=f"{kind} parallelism"):
        read(file_set_of(tmp_path), FOLDER)


def test_model_parallelism_is_refused(tmp_path):
    save(tmp_path, 2, 1)
    (tmp_path / FOLDER / "bf16_zero_pp_rank_0_mp_rank_01_optim_states.pt").touch()
    with pytest.raises(UnsupportedSetupError, match="model parallelism"):
        read(file_set_of(tmp_path), FOLDER)
