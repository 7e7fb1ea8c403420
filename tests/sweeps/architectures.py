"""Takes every architecture in transformers through this package: `python -m tests.sweeps.architectures [NAME ...]`."""

import tests.conftest  # noqa: F401  # isort: skip  # Sets the variables that torch reads on import.

import argparse
import enum
import random
import resource
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import transformers

from tests.support import preload  # noqa: F401
from tests.support.ranks import Outcome, launch
from tests.sweeps import round_trips
from tests.sweeps.tiny_models import Tiny, architectures, tiny
from trainer_fsdp_fix.tools import (
    export_model,  # noqa: F401  # Imported once, and not in each fork.
    export_resumable,  # noqa: F401  # Imported once, and not in each fork.
)

SHARDED = ("fsdp1", "fsdp2", "zero2", "zero3")
_MEMORY_LIMIT, _SECONDS = 8 << 30, 120


class Status(enum.Enum):
    PASSED = "passed"
    PASSED_WITHOUT_FORWARD = "passed, judged by tensors alone"
    NOT_BUILT = "cannot be built tiny"
    UPSTREAM = "upstream exception"
    FAILED = "FAILED"


class Verdict(NamedTuple):
    status: Status
    detail: str = ""
    log: str = ""


def check(name: str, folder: Path) -> tuple[Verdict, Tiny | None]:
    """Run the round trips of one process. Also returns the architecture, if it can go on to `check_sharded`."""

    def job() -> Tiny:
        round_trips.in_one_process(found := tiny(name), folder)
        if found.inputs:
            round_trips.block_by_block(found)
        return found

    outcome = _isolated(job)
    if outcome.error:
        kind, _, detail = outcome.error.partition(": ")
        status = {"CannotBuildError": Status.NOT_BUILT, "UpstreamError": Status.UPSTREAM}.get(kind, Status.FAILED)
        return Verdict(status, detail or kind, outcome.log), None
    if outcome.value.inputs is None:
        return Verdict(Status.PASSED_WITHOUT_FORWARD), None
    return Verdict(Status.PASSED), outcome.value


def check_sharded(found: Tiny, folder: Path, backend: str) -> Verdict:
    """Run the round trips of two ranks, in the folder that `check` used."""
    outcome = _isolated(lambda: round_trips.on_ranks(found, folder, backend), ranks=2)
    if not outcome.error:
        outcome = _isolated(lambda: round_trips.judge_ranks(found, folder, backend))
    elif error := _isolated(lambda: round_trips.stock_on_ranks(found, folder, backend), ranks=2).error:
        return Verdict(Status.UPSTREAM, f"stock Trainer cannot train it: {error:.200}", outcome.log)
    return Verdict(Status.FAILED, outcome.error, outcome.log) if outcome.error else Verdict(Status.PASSED)


def sample(count: int, seed: int | str) -> list[str]:
    """Return `count` architectures, drawn from each family in turn."""
    families = defaultdict(list)
    for name, family in architectures().items():
        families[family].append(name)
    generator = random.Random(seed)
    places = {
        name: place for names in families.values() for place, name in enumerate(generator.sample(names, len(names)))
    }
    return sorted(places, key=places.__getitem__)[:count]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="model classes to run instead of all")
    parser.add_argument("--sharded", type=int, default=15, help="how many also run on each sharded backend")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--logs", action="store_true", help="print the traceback of each failure")
    args = parser.parse_args(argv)
    if unknown := set(args.names) - architectures().keys():
        parser.error(f"not in the Auto mappings: {', '.join(sorted(unknown))}")
    drawn = {name: args.names[: args.sharded] or sample(args.sharded, f"{args.seed} {name}") for name in SHARDED}
    began, results = time.monotonic(), defaultdict(dict)

    def report(name: str, backend: str, verdict: Verdict) -> None:
        results[backend][name] = verdict
        print(f"{name} ({backend}): {verdict.status.value}. {verdict.detail}", flush=True)
        if args.logs and verdict.status in (Status.FAILED, Status.UPSTREAM):
            print(verdict.log[-5000:])

    for name in args.names or architectures():
        with tempfile.TemporaryDirectory() as folder:
            verdict, found = check(name, Path(folder))
            report(name, "one process", verdict)
            for backend in SHARDED:
                if found and name in drawn[backend]:
                    report(name, backend, check_sharded(found, Path(folder), backend))
    print(f"\ntransformers {transformers.__version__}, {time.monotonic() - began:.0f} s")
    for backend, verdicts in results.items():
        _summarise(backend, verdicts)
    return int(any(one.status is Status.FAILED for verdicts in results.values() for one in verdicts.values()))


def _summarise(backend: str, verdicts: dict[str, Verdict]) -> None:
    built = sum(verdict.status is not Status.NOT_BUILT for verdict in verdicts.values())
    print(f"{backend}: {len(verdicts)} architectures, {built} built")
    for status in Status:
        if names := [name for name, verdict in verdicts.items() if verdict.status is status]:
            print(f"  {status.value}: {len(names)}", "" if status is Status.PASSED else f"({', '.join(names)})")


def _isolated(job: Callable[[], object], ranks: int = 1) -> Outcome:
    """Run a job in forked ranks, offline and with limits on memory and time. Returns the first failure, if any."""

    def confine(node: int) -> None:
        huggingface_hub.constants.HF_HUB_OFFLINE = True  # Some default configs would fetch a backbone's.
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT, _MEMORY_LIMIT))

    outcomes = launch(job, ranks, enter=confine, timeout=_SECONDS)
    return next((outcome for outcome in outcomes if outcome.error), outcomes[0])


if __name__ == "__main__":
    sys.exit(main())
