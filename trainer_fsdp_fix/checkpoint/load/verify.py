"""Checks a checkpoint's files against its manifest, each storage domain its own, the ranks sharing the reading."""

import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from trainer_fsdp_fix.checkpoint.lifecycle.replication import Holders
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import Domains
from trainer_fsdp_fix.formats.manifest import Manifest
from trainer_fsdp_fix.messages import listing
from trainer_fsdp_fix.storage import files

# One reader does not keep an NVMe drive or a network filesystem busy.
_READERS = 4

Faults = dict[str, dict[int, str]]
"""For each file, what is wrong with it in each domain that has a bad copy."""


def survey(
    folder: Path, record: Manifest, paths: Collection[str], present: Collection[int], domains: Domains, ranks: Ranks
) -> tuple[Holders, Faults]:
    """A collective. `present` are the domains whose `folder` belongs to this save."""
    mine = _check(folder, record, paths, domains) if domains.mine in present else {}
    holders: Holders = {path: list(present) for path in paths}
    faults: Faults = {}
    for rank, report in enumerate(ranks.gather("faults", mine)):
        domain = domains.leader_of[rank]
        for path, fault in report.items():
            if domain in holders[path]:
                holders[path].remove(domain)
            if fault != files.MISSING:
                faults.setdefault(path, {})[domain] = fault
    return holders, faults


def describe_losses(record: Manifest, holders: Holders, faults: Faults, domains: Domains) -> str:
    """The files without a good copy, or nothing."""
    losses = [
        describe_fault(path, faults[path], domains)
        if path in faults
        else f"{path} {files.MISSING} (written on {listing(dict.fromkeys(record.files[path].hosts), 3)})"
        for path, found in holders.items()
        if not found
    ]
    return listing(losses, 12, "; ")


def describe_fault(path: str, faults: dict[int, str], domains: Domains) -> str:
    return f"{path} " + " and ".join(f"{fault} on {domains.hosts[domain]}" for domain, fault in faults.items())


def _check(folder: Path, record: Manifest, paths: Collection[str], domains: Domains) -> dict[str, str]:
    blocks = [(path, block) for path in sorted(paths) for block in range(len(record.files[path].digest.checksums) or 1)]
    mine = [(path, block) for turn, (path, block) in enumerate(blocks) if _reader(path, turn, domains) == domains.rank]
    with ThreadPoolExecutor(_READERS) as pool:
        results = pool.map(lambda job: files.fault_in(folder / job[0], record.files[job[0]].digest, [job[1]]), mine)
        return {path: fault for (path, _), fault in zip(mine, results, strict=True) if fault}


def _reader(path: str, turn: int, domains: Domains) -> int:
    """A rank checks its own file where it can: the fill then finds it in that node's page cache."""
    owner = re.search(r"rank-(\d+)\.", path)
    if owner and int(owner[1]) < len(domains.leader_of) and domains.leader_of[int(owner[1])] == domains.mine:
        return int(owner[1])
    return domains.member(domains.mine, turn)
