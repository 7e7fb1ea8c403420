"""Works out how much of `time_limit` is left."""

import os
import subprocess
import time

import psutil

from trainer_fsdp_fix.config import SLURM, FSDPSafeConfig
from trainer_fsdp_fix.distributed.ranks import Ranks
from trainer_fsdp_fix.durations import seconds_in
from trainer_fsdp_fix.errors import UnsupportedSetupError
from trainer_fsdp_fix.messages import logger

_SQUEUE_SECONDS = 30


def seconds_left(config: FSDPSafeConfig, ranks: Ranks) -> float | None:
    """Return the time until this rank's deadline, or `None` if it has none. Every rank must call it."""
    if config.time_limit is None:
        return None
    if config.time_limit != SLURM:
        return float(config.time_limit) - (time.time() - psutil.Process().create_time())
    try:
        with ranks.together("read the end of the SLURM job"):
            return ranks.broadcast("time left", _left_under_slurm() if ranks.is_main else None)
    except UnsupportedSetupError as error:
        if config.is_given("time_limit"):
            raise
        if ranks.is_main:  # The limit was only a default of `unattended`, and the job still saves on a signal.
            logger.warning("This run has no time limit: %s", error)
        return None


def _left_under_slurm() -> float | None:
    remedy = "Give time_limit as a length of time, such as 4h."
    if (end := os.environ.get("SLURM_JOB_END_TIME", "")).isdecimal():  # SLURM sets it from 23.02 on.
        return float(end) - time.time()
    job = os.environ.get("SLURM_JOB_ID", "")
    if not job.isdecimal():
        raise UnsupportedSetupError(f'time_limit is "slurm", but SLURM_JOB_ID names no job. {remedy}')
    try:
        command = ["squeue", "--noheader", f"--jobs={job}", "--format=%L"]
        answer = subprocess.run(command, capture_output=True, text=True, check=True, timeout=_SQUEUE_SECONDS).stdout
    except (OSError, subprocess.SubprocessError) as error:
        raise UnsupportedSetupError(f"SLURM_JOB_END_TIME is not set, and squeue failed ({error}). {remedy}") from error
    left = answer.strip().partition("\n")[0]
    if left != "UNLIMITED" and seconds_in(left) is None:
        raise UnsupportedSetupError(f"squeue gives {left[:40]!r} as the time that is left. {remedy}")
    return seconds_in(left)
