"""Lists and reads the files of another program's checkpoint, spread over the nodes of a job or over folders."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.distributed.topology import DiskTopology
from trainer_fsdp_fix.errors import CheckpointError, DamagedCheckpointError, UnreadableCheckpointError
from trainer_fsdp_fix.storage import folders
from trainer_fsdp_fix.storage.retry import retried


class ClusterFileSet:
    """The files in a folder on all disks, or the one named `only`. All ranks make it, and call `read`, together."""

    def __init__(self, folder: Path, topology: DiskTopology, ranks: Ranks, only: str | None = None) -> None:
        self.folder, self.topology, self.ranks = folder, topology, ranks
        mine = _sizes_in(folder, only) if topology.is_first_on_disk else {}
        self.sizes, self.locations = _largest(enumerate(ranks.gather("files", mine)))

    def read(self, reader: Callable[..., Any], requests: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Run each request on one rank that has its file, and return all results on every rank."""
        results = {
            turn: _attempt(reader, self.folder / name, rest)
            for turn, (name, *rest) in enumerate(requests)
            if self.topology.rank_on(self.locations[name][0], turn) == self.ranks.rank
        }
        for report in self.ranks.gather("file contents", results):
            results.update(report)
        return _raise_first_error([results[turn] for turn in range(len(requests))])


class FolderFileSet:
    """The files in several folders of one machine. `paths` says which of the folders each file is taken from."""

    def __init__(self, sources: Sequence[Path]) -> None:
        self.sizes, locations = _largest(enumerate(map(_sizes_in, sources)))
        self.paths = {name: sources[found[0]] / name for name, found in locations.items()}

    def read(self, reader: Callable[..., Any], requests: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Return `reader(path, *rest)` for each request `(name, *rest)`."""
        return _raise_first_error([_attempt(reader, self.paths[name], rest) for name, *rest in requests])


@retried
def _sizes_in(folder: Path, only: str | None = None) -> dict[str, int]:
    """Return the sizes of the files down to two levels. Links are followed, since the Hub's cache is made of them."""
    paths = [folder / only] if only else [*folder.glob("*"), *folder.glob("*/*")]
    names = {os.fspath(path.relative_to(folder)): path for path in paths if path.is_file()}
    return {name: path.stat().st_size for name, path in sorted(names.items()) if folders.HIDDEN_PREFIX not in name}


def _largest(reports: Iterable[tuple[int, dict[str, int]]]) -> tuple[dict[str, int], dict[str, list[int]]]:
    """Return each file's largest size, and the places that have it at that size. A shorter one is unfinished."""
    sizes: dict[str, int] = {}
    locations: dict[str, list[int]] = {}
    for place, report in reports:
        for name, size in report.items():
            if size > sizes.get(name, -1):
                sizes[name], locations[name] = size, []
            if size == sizes[name]:
                locations[name].append(place)
    return sizes, locations


def _attempt(reader: Callable[..., Any], path: Path, rest: Sequence[Any]) -> Any:
    """Return what `reader` returns or the error that it raises, so that the error can be sent to the other ranks."""
    try:
        return retried(reader)(path, *rest)
    except CheckpointError as error:
        return error
    except FileNotFoundError:
        return DamagedCheckpointError(f"{path} is missing.")
    except OSError as error:
        return UnreadableCheckpointError(f"{path} cannot be read ({error.strerror}). Check that disk, and try again.")


def _raise_first_error(results: list[Any]) -> list[Any]:
    for result in results:
        if isinstance(result, CheckpointError):
            raise result
    return results
