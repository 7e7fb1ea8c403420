"""A save of a large Llama with AdamW on 1,024 ranks and 128 private disks, planned in one process."""

import collections
import functools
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
from trainer_fsdp_fix.formats import filenames, manifest
from trainer_fsdp_fix.formats.manifest import FileRecord, Manifest, Placement
from trainer_fsdp_fix.hf.weights.hub_files import MAX_FILE_SIZE, split_into_files
from trainer_fsdp_fix.sharding.coverage import solve
from trainer_fsdp_fix.sharding.region import Region
from trainer_fsdp_fix.sharding.shard import TensorKey, TensorSpec
from trainer_fsdp_fix.sharding.tile import Tile
from trainer_fsdp_fix.storage.checksum import BLOCK, Digest

RANKS, RANKS_A_NODE = 1024, 8
LLAMA_3 = {"vocab_size": 128256, "num_key_value_heads": 8, "tie_word_embeddings": False}
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
LLAMA_405B = {"hidden_size": 16384, "intermediate_size": 53248, "num_hidden_layers": 126, "num_attention_heads": 128}
SMALL_FILES = 10
"""About as many as rank 0 writes: configs, tokenizer, index, arguments, scheduler and state."""


def simulate(sizes=LLAMA_405B, tp_size=1):
    """Rank 0's seconds of planning, the counts of files and messages, and the manifest's size."""
    with torch.device("meta"):
        model = models.llama(**LLAMA_3 | sizes)
    weights = {TensorKey("model", name): TensorSpec.of(param) for name, param in model.named_parameters()}
    slots = {
        TensorKey("optimizer", key.name, slot): weights[key] for key in weights for slot in ("exp_avg", "exp_avg_sq")
    }
    files = split_into_files([SliceEntry.whole(key.name, spec, key) for key, spec in weights.items()], MAX_FILE_SIZE)[0]
    seconds, received, stored = 0.0, 0, {}
    for specs, public in ((weights, files), (slots, ())):
        tiles = {key: _tiles(spec, tp_size) for key, spec in specs.items() if _is_cut_by_columns(key, tp_size)}
        regions = np.stack([_regions(spec.shape, tp_size, key in tiles) for key, spec in specs.items()])
        began = time.perf_counter()
        agreed = Coverage(specs, solve(specs, regions)[0], {}, tiles=tiles)
        dealt = deal_files(public, agreed, range(RANKS_A_NODE), dict.fromkeys(range(RANKS_A_NODE), "main"))
        write = TensorWrite("", (), public, filenames.optimizer_shards("optimizer"))
        mine, places = tensor_plan.assign_files(write, agreed, 0, dealt)
        entries = (entry for file in mine for entry in file.entries)
        rounds = cut_into_rounds(want for entry in entries for want in tensor_plan.requests_for(entry, agreed, {}, 0))
        seconds += time.perf_counter() - began
        received += sum(message.part.source != 0 for messages in rounds for message in messages)
        stored |= places
    counts = {"messages that a writer of weights receives": received, "tensors that each rank sends": len(weights)}
    records, disks = _records(files, slots)
    content = manifest.encode(Manifest("0" * 16, 0.0, {"ranks": RANKS}, records, stored))
    assert manifest.decode(content).tensors == stored
    counts |= {"files of weights": len(files), "bytes of the manifest": len(content)}
    return {"seconds": seconds} | counts | _copies(records, disks)


def _is_cut_by_columns(key, tp_size):
    return tp_size > 1 and key.name.endswith(("o_proj.weight", "down_proj.weight"))


def _tiles(spec, tp_size):
    return tuple(Tile.of(spec.shape[1], [Region.even_share(spec.shape[1], part, tp_size)]) for part in range(tp_size))


@functools.cache
def _regions(shape, tp_size, by_columns):
    """Each rank's region, counted tile by tile. Tensor parallelism cuts the matrices, and FSDP what that leaves."""
    parts = tp_size if len(shape) > 1 else 1
    size = int(np.prod(shape)) // parts
    rows = shape[0] if by_columns else shape[0] // parts
    shares = [Region.even_share(rows, rank // tp_size, RANKS // tp_size).scale(size // rows) for rank in range(RANKS)]
    return np.array([share.shift(rank % parts * size) for rank, share in enumerate(shares)])


def _records(files, slots):
    """The manifest's record of each file, and the disk that it is written to."""
    found = [(file.path, sum(spec.nbytes for spec in file.specs.values()), Placement.MAIN, 0) for file in files]
    found += [(f"small-{number}", 1000, Placement.ALL, 0) for number in range(SMALL_FILES)]
    share = sum(spec.nbytes for spec in slots.values()) // RANKS
    for rank in range(RANKS):
        random, disk = BytesWrite(filenames.for_rank(filenames.RNG_STATE, rank), b""), rank - rank % RANKS_A_NODE
        found.append((random.path, 15_000, random.placement, disk))
        found.append((filenames.for_rank(filenames.optimizer_shards("optimizer"), rank), share, Placement.ANY, disk))
    records = {
        path: FileRecord(Digest(size, ("0" * 16,) * -(-size // BLOCK)), placement, ("node-000", "node-001"))
        for path, size, placement, _ in found
    }
    return records, {path: [disk] for path, _, _, disk in found}


def _copies(records, disks):
    topology = DiskTopology(0, tuple(rank - rank % RANKS_A_NODE for rank in range(RANKS)), ())
    copies = missing_copies(records, disks, topology.ranks_on, count=2)
    by_rank = collections.Counter(topology.rank_on(copy.target, turn) for turn, copy in enumerate(copies))
    return {"files": len(records), "copies": len(copies), "most copies that a rank receives": max(by_rank.values())}
