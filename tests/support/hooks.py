"""Holds hooks back until training has come to a known point, so that no test depends on their speed."""

import json
import logging
import threading

from transformers import TrainerCallback

from trainer_fsdp_fix.checkpoint.save import hook_queue
from trainer_fsdp_fix.messages import logger


def opened_by(text):
    """An event that is set when this rank logs `text`. From now on, each wait for hooks is logged as it begins."""
    gate, handler = threading.Event(), logging.Handler()
    handler.emit = lambda record: text in record.getMessage() and gate.set()
    logger.addHandler(handler)
    hook_queue._QUIET_SECONDS = -1
    return gate


class Reader(TrainerCallback):
    """Waits for `gate`, compares the state that it is given with the stored one, and notes the step."""

    def __init__(self, gate=None):
        self.gate, self.steps = gate, []

    def on_checkpoint_finished(self, args, state, control, checkpoint, **kwargs):
        assert threading.current_thread() is not threading.main_thread()
        assert self.gate is None or self.gate.wait(40)
        stored = json.loads((checkpoint / "trainer_state.json").read_text())
        assert (stored["global_step"], len(stored["log_history"])) == (state.global_step, len(state.log_history))
        self.steps.append(state.global_step)
