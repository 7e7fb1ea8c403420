"""Runs the tests that are marked `gpu`, and a short benchmark, within a time limit. Prints a report to send us.

It installs and downloads nothing. With `TEST_DEVICE=cpu` it does the same on CPU ranks.
"""

import argparse
import contextlib
import importlib.metadata
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

PACKAGES = ("torch", "transformers", "accelerate", "deepspeed", "peft")
MODULES = ("integration/test_gpu.py", "checkpoint/save/test_overlap.py", "hf/trainer/test_resume.py")
MODULES += (
    "checkpoint/save/test_frozen_check.py",
    "hf/trainer/unattended/test_rescue.py",
    "hf/weights/test_load_pretrained.py",
)
SHARE_OF_THE_TESTS = 0.75
SECONDS_TO_END = 10


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu_report", description=__doc__)
    parser.add_argument("--seconds", type=float, default=570, help="the time limit")
    parser.add_argument("--only", default="", help="runs only the tests that this matches, as pytest's -k does")
    options, began = parser.parse_args(), time.monotonic()
    os.environ.setdefault("TEST_DEVICE", "cuda")
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")
    with tempfile.TemporaryDirectory() as scratch:
        tests, passed = run_tests(Path(scratch), options.only, options.seconds * SHARE_OF_THE_TESTS)
        benchmark, measured = run_benchmark(Path(scratch), options.seconds - (time.monotonic() - began))
    versions = ", ".join(f"{name} {version_of(name)}" for name in PACKAGES)
    print("\n===== trainer_fsdp_fix: please send us all from this line on =====")
    print(f"Python {platform.python_version()}, {versions}", *tests, *benchmark, sep="\n")
    print(f"{time.monotonic() - began:.0f} s in all")
    sys.exit(0 if passed and measured else 1)


def run_tests(scratch, only, seconds):
    """Returns the lines of the report, and whether all tests have run and passed."""
    results, here = scratch / "tests.xml", Path(__file__).parent
    workers = ["-n", str(min(4, os.cpu_count() // 4))] if version_of("pytest-xdist") != "absent" else []
    arguments = ["-m", "gpu", "-k", only, "-q", "--tb=short", *workers, f"--junitxml={results}"]
    status = run_module("pytest", [*arguments, *(str(here / name) for name in MODULES)], seconds)
    lines = []
    for case in ElementTree.parse(results).iter("testcase") if results.exists() else ():
        problem = next((one for one in case if one.tag in ("failure", "error", "skipped")), None)
        if case.get("name"):  # A test that was cut short has none.
            lines.append(f"{'passed' if problem is None else problem.tag:8}{case.get('name')}")
        if problem is not None and problem.tag != "skipped":
            lines += [f"        {line[:200]}" for line in (problem.text or "").strip().splitlines()[-12:]]
    if status:
        lines.append("The tests have run out of time." if status == "late" else f"pytest ended with status {status}.")
    return lines, not status


def run_benchmark(scratch, seconds):
    arguments = ["--device", os.environ["TEST_DEVICE"], "--only", "quick", "--rounds", "3", "--output", str(scratch)]
    if status := run_module("benchmarks", arguments, seconds):
        return [f"The benchmark has not finished ({status})."], False
    report = json.loads((scratch / "benchmark.json").read_text())
    lines = [f"{name}: {value}" for name, value in report["setup"].items()]
    lines += [f"{name}: {found['median']:.3f} s" for name, found in report["quick"].items()]
    return lines + [f"{one['what']}: {one['measured']:.2f} (at most {one['limit']})" for one in report["targets"]], True


def run_module(name, arguments, seconds):
    """Returns its exit status, or `late`."""
    with subprocess.Popen([sys.executable, "-m", name, *arguments], start_new_session=True) as process:
        try:
            return process.wait(max(1, seconds - SECONDS_TO_END))
        except subprocess.TimeoutExpired:
            return "late"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGINT)  # pytest then still writes its results.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(SECONDS_TO_END)
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def version_of(package):
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    return "absent"


if __name__ == "__main__":
    main()
