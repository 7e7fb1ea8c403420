"""Measures checkpoints against stock Trainer, torch and the hardware's limits. Writes JSON and a chart."""

import argparse
import json
import os
import tempfile
from pathlib import Path

PART_NAMES = ("speed", "memory", "scaling", "checks", "plan")

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
parser.add_argument("--ranks", type=int, default=2, help="at least 2; they share the GPUs if there are too few")
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--only", nargs="+", choices=PART_NAMES, default=PART_NAMES, help="the parts to measure")
parser.add_argument(
    "--disk", type=Path, help="a folder on the disk to measure, with 20 GB free (default: the temporary one)"
)
parser.add_argument("--output", type=Path, default=Path("docs"), help="where benchmark.json and benchmark.png go")
options = parser.parse_args()
if options.ranks < 2:
    parser.error("--ranks must be at least 2, or nothing is sharded")
os.environ["TEST_DEVICE"] = options.device  # The imports below read it.

import tests.conftest  # noqa: E402, F401

# isort: split
from benchmarks.chart import draw  # noqa: E402
from benchmarks.measure import describe_setup  # noqa: E402
from benchmarks.parts import PARTS, on  # noqa: E402

report, targets = {"setup": on(options.ranks, describe_setup)[0]}, []
options.output.mkdir(parents=True, exist_ok=True)
for name in options.only:
    with tempfile.TemporaryDirectory(dir=options.disk) as scratch:
        results, found = PARTS[name](Path(scratch), options.ranks, options.rounds)
    report |= results
    for what, value, limit in found:
        targets.append({"what": what, "measured": value, "limit": limit, "met": value <= limit})
        print(f"{'met ' if value <= limit else 'MISS'}  {what}: {value:.2f} (at most {limit})", flush=True)
    (options.output / "benchmark.json").write_text(json.dumps(report | {"targets": targets}, indent=1) + "\n")
if "saves" in report:
    draw(report["saves"], options.output / "benchmark.png")
