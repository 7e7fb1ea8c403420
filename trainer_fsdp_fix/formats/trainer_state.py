"""Reads `trainer_state.json`: the step, the best checkpoint and the evaluations so far."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from trainer_fsdp_fix.errors import DamagedCheckpointError
from trainer_fsdp_fix.formats.json_values import count, typed
from trainer_fsdp_fix.storage.activity import working_on
from trainer_fsdp_fix.storage.retry import retried


@retried
def read(path: Path) -> dict[str, Any]:
    """Return the file's content. Raises `DamagedCheckpointError` if it is cut short or is no trainer's state."""
    try:
        with working_on("reading", path):
            state = typed(json.loads(path.read_bytes()), dict)
        count(state["global_step"])
        typed(state.get("best_model_checkpoint") or "", str)
        for entry in typed(state.get("log_history") or [], list):
            typed(entry, dict)
    except KeyError as error:
        raise DamagedCheckpointError(f"{path} is no trainer's state: it has no {error}.") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise DamagedCheckpointError(f"{path} is cut short, or is no trainer's state ({error}).") from None
    return state


@retried
def best_step(path: Path) -> int | None:
    """Return the step of the best checkpoint, without parsing the log. Trainer sorts the keys, so it comes early."""
    with working_on("reading", path), path.open("rb") as file:
        match = re.search(rb'"best_model_checkpoint": ".*checkpoint-([0-9]{1,18})/?"', file.read(8192))
    return int(match[1]) if match else None


def scores(log_history: Iterable[Mapping[str, Any]], metric: str) -> dict[int, float]:
    """Return the finite values of an evaluation metric by step. Its name may lack `eval_`, as in Trainer's settings."""
    key = metric if metric.startswith("eval_") else f"eval_{metric}"
    return {
        entry["step"]: float(entry[key])
        for entry in log_history
        if isinstance(entry.get("step"), int) and isinstance(entry.get(key), int | float) and math.isfinite(entry[key])
    }
