"""A save of Llama 3.1 405B with AdamW on 1,024 ranks and 128 private disks, planned in one process."""

import collections
import time

import numpy as np
import torch

from tests.support import models
from trainer_fsdp_fix.checkpoint.lifecycle.file_copies import missing_copies
from trainer_fsdp_fix.checkpoint.save import tensor_plan
from trainer_fsdp_fix.checkpoint.save.coverage import Coverage
from trainer_fsdp_fix.checkpoint.save.file_parts import deal_files
from trainer_fsdp_fix.checkpoint.save.writes import BytesWrite, SliceEntry, TensorWrite
from trainer_fsdp_fix.distributed.topology import DiskTopology
from trainer_fsdp_fix.distributed.transfer import cut_into_rounds
from trainer_fsdp_fix.formats import filenames
from trainer_fsdp_fix.formats.manifest import FileRecord, Placement
from trainer_fsdp_fix.hf.weights.hub_files import MAX_FILE_SIZE, split_into_files
from trainer_fsdp_fix.sharding.coverage import solve
from trainer_fsdp_fix.sharding.shard import TensorKey, TensorSpec
from trainer_fsdp_fix.storage.checksum import Digest

RANKS, RANKS_A_NODE = 1024, 8
SIZES = {"vocab_size": 128256, "hidden_size": 16384, "intermediate_size": 53248, "num_hidden_layers": 126}
SIZES |= {"num_attention_heads": 128, "num_key_value_heads": 8, "tie_word_embeddings": False}
SMALL_FILES = 10
"""About as many as rank 0 writes: configs, tokenizer, index, arguments, scheduler and state."""


def simulate():
    """Rank 0's seconds of planning, and the counts of files and messages."""
    with torch.device("meta"):
        model = models.llama(**SIZES)
    weights = {TensorKey("model", name): TensorSpec.of(param) for name, param in model.named_parameters()}
    slots = {
        TensorKey("optimizer", key.name, slot): weights[key] for key in weights for slot in ("exp_avg", "exp_avg_sq")
    }
    files = split_into_files([SliceEntry.whole(key.name, spec, key) for key, spec in weights.items()], MAX_FILE_SIZE)[0]
    seconds, received = 0.0, 0
    for specs, public in ((weights, files), (slots, ())):
        regions, began = _even_regions(specs), time.perf_counter()
        agreed = Coverage(specs, solve(specs, regions)[0], {})
        dealt = deal_files(public, agreed, range(RANKS_A_NODE), dict.fromkeys(range(RANKS_A_NODE), "main"))
        mine = tensor_plan.assign_files(TensorWrite("", (), public, "rank-*"), agreed, 0, dealt)[0]
        entries = (entry for file in mine for entry in file.entries)
        rounds = cut_into_rounds(want for entry in entries for want in tensor_plan.requests_for(entry, agreed, {}, 0))
        seconds += time.perf_counter() - began
        received += sum(message.part.source != 0 for messages in rounds for message in messages)
    counts = {"messages that a writer of weights receives": received, "tensors that each rank sends": len(weights)}
    return {"seconds": seconds, "files of weights": len(files)} | counts | _copies(files, slots)


def _even_regions(specs):
    rows = np.array([spec.shape[0] for spec in specs.values()])[:, None]
    row_lengths = np.array([spec.numel for spec in specs.values()])[:, None] // rows
    borders = np.minimum(rows, -(-rows // RANKS) * np.arange(RANKS + 1)) * row_lengths
    return np.stack([borders[:, :-1], borders[:, 1:]], -1)


def _copies(files, slots):
    topology = DiskTopology(0, tuple(rank - rank % RANKS_A_NODE for rank in range(RANKS)), ())
    found = [(file.path, sum(spec.nbytes for spec in file.specs.values()), Placement.MAIN, 0) for file in files]
    found += [(f"small-{number}", 1000, Placement.ALL, 0) for number in range(SMALL_FILES)]
    share = sum(spec.nbytes for spec in slots.values()) // RANKS
    for rank, disk in enumerate(topology.disk_of):
        random = BytesWrite(filenames.for_rank(filenames.RNG_STATE, rank), b"")
        found.append((random.path, 15_000, random.placement, disk))
        found.append((filenames.for_rank(filenames.optimizer_shards("optimizer"), rank), share, Placement.ANY, disk))
    records = {path: FileRecord(Digest(size, ()), placement) for path, size, placement, _ in found}
    copies = missing_copies(records, {path: [disk] for path, _, _, disk in found}, topology.ranks_on, count=2)
    by_rank = collections.Counter(topology.rank_on(copy.target, turn) for turn, copy in enumerate(copies))
    return {"files": len(records), "copies": len(copies), "most copies that a rank receives": max(by_rank.values())}
