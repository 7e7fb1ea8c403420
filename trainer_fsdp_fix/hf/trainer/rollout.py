"""The completions that TRL's GRPO, RLOO and similar trainers generate once, and then train on for several steps."""

import sys
from collections.abc import Mapping
from typing import Any

from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.patches.trl_rollouts import BATCHES, MICRO_STEP


def uses_rollouts(trainer: Any) -> bool:
    """Return whether a trainer reuses rollouts. It goes by attributes, since other libraries copy TRL's classes."""
    return "trl" in sys.modules and hasattr(trainer, "num_iterations") and hasattr(trainer.args, "steps_per_generation")


class Rollout:
    """One rank's part of a trainer's current rollout, as an object to register."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._is_restored = False

    @property
    def is_lost(self) -> bool:
        """Whether the run has resumed in the middle of a rollout whose completions could not be restored."""
        state, args = self._trainer.state, self._trainer.args
        is_midway = state.global_step * args.gradient_accumulation_steps % self._length != 0
        return is_midway and not self._is_restored and state.global_step < state.max_steps

    def state_dict(self) -> dict[str, Any]:
        """Return the position in the rollout, and its batches unless they are used up."""
        if not self._is_reachable:
            return {}
        step = MICRO_STEP.get(on=self._trainer)
        # Given `None` in place of a list, TRL would work out the step anew, and be wrong after a short last step.
        batches = BATCHES.get(on=self._trainer) if step % self._length else []
        return {"layout": self._layout(), "step": step, "batches": batches}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the rollout, if this run cuts it into the same batches and goes on from the same prompts."""
        if self._is_reachable and state.get("layout") == self._layout() and not self._trainer.args.ignore_data_skip:
            MICRO_STEP.set(state["step"], on=self._trainer)
            BATCHES.set(state["batches"], on=self._trainer)
            self._is_restored = True

    @property
    def _is_reachable(self) -> bool:
        """Whether this release of TRL has the private attributes that hold a rollout. If not, none is saved."""
        return hasattr(self._trainer, BATCHES.name) and hasattr(self._trainer, MICRO_STEP.name)

    @property
    def _length(self) -> int:
        """How many forward passes one rollout serves."""
        return int(self._trainer.args.steps_per_generation * self._trainer.num_iterations)

    def _layout(self) -> dict[str, int | None]:
        trainer, args = self._trainer, self._trainer.args
        return {
            "ranks": args.world_size,
            "ranks_per_batch": compat.ranks_per_batch(trainer.accelerator),
            "batch_size": compat.per_device_batch(trainer),
            "gradient_accumulation_steps": args.gradient_accumulation_steps,
            "steps_per_generation": args.steps_per_generation,
            "num_iterations": trainer.num_iterations,
            "num_generations": getattr(trainer, "num_generations", None),
        }
