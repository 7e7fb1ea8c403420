"""Measures checkpoints against stock Trainer, torch and the hardware's limits. Writes JSON and a chart."""

import argparse
import functools
import json
import os
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

PART_NAMES = ("stalls", "speed", "memory", "scaling", "parallel", "checks", "remote", "plan")

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
parser.add_argument("--ranks", type=int, default=2, help="at least 2; they share the GPUs if there are too few")
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument(
    "--only",
    nargs="+",
    choices=(*PART_NAMES, "quick"),
    default=PART_NAMES,
    help="the parts to measure; quick is FSDP2's stall",
)
parser.add_argument(
    "--disk", type=Path, help="a folder on the disk to measure, with 20 GB free (default: the temporary one)"
)
parser.add_argument("--output", type=Path, default=Path("docs"), help="where benchmark.json and benchmark.png go")
parser.add_argument(
    "--s3", metavar="URL", help="an S3 server on 127.0.0.1 whose key and secret are `test` (default: moto)"
)
options = parser.parse_args()
if options.s3 and urlsplit(options.s3).hostname != "127.0.0.1":
    parser.error("--s3 must be on loopback, such as http://127.0.0.1:8333")
if options.ranks < 2:
    parser.error("--ranks must be at least 2, or nothing is sharded")
os.environ["TEST_DEVICE"] = options.device  # The imports below read it.

import tests.conftest  # noqa: E402, F401

# isort: split
from benchmarks.measure import describe_setup  # noqa: E402
from benchmarks.parts import PARTS, on  # noqa: E402

parts = PARTS | {"remote": functools.partial(PARTS["remote"], endpoint=options.s3)}
report, file = {"setup": on(options.ranks, describe_setup)[0]}, options.output / "benchmark.json"
if file.exists() and set(options.only) != set(PART_NAMES):  # The other parts stay, if they are of the same set-up.
    earlier = json.loads(file.read_text())
    if earlier["setup"] == report["setup"]:
        report = earlier
targets = {target["what"]: target for target in report.pop("targets", ())}
options.output.mkdir(parents=True, exist_ok=True)
for name in options.only:
    with tempfile.TemporaryDirectory(dir=options.disk) as scratch:
        results, found = parts[name](Path(scratch), options.ranks, options.rounds)
    report |= results
    for what, value, limit in found:
        targets[what] = {"what": what, "measured": value, "limit": limit, "met": value <= limit}
        print(f"{'met ' if value <= limit else 'MISS'}  {what}: {value:.2f} (at most {limit})", flush=True)
    file.write_text(json.dumps(report | {"targets": list(targets.values())}, indent=1) + "\n")
if {"speed", "stalls"} & set(options.only) and {"saves", "stalls"} <= report.keys():
    from benchmarks.chart import draw  # Only this needs matplotlib.

    draw(report, options.output / "benchmark.png")
