"""`TrainerAdapter`: connects one `Trainer` to a `CheckpointManager`, and owns the parts that do the work."""

import contextlib
from collections.abc import Iterator
from typing import Any

from transformers import Trainer

from trainer_fsdp_fix.backends.detect import backend_of
from trainer_fsdp_fix.config import FSDPSafeConfig
from trainer_fsdp_fix.hf import compat
from trainer_fsdp_fix.hf.patches.accelerator import wrapping_ties_together
from trainer_fsdp_fix.hf.patches.training_loop import patched_training_loop
from trainer_fsdp_fix.hf.trainer import preflight, resume_argument, signals
from trainer_fsdp_fix.hf.trainer.context import TrainerContext
from trainer_fsdp_fix.hf.trainer.data.position import DataPosition
from trainer_fsdp_fix.hf.trainer.evaluation import Evaluator
from trainer_fsdp_fix.hf.trainer.output_dir import OutputDir
from trainer_fsdp_fix.hf.trainer.own_loaders import OwnLoaders
from trainer_fsdp_fix.hf.trainer.registered_state import RegisteredState
from trainer_fsdp_fix.hf.trainer.remote import Remote
from trainer_fsdp_fix.hf.trainer.resume import Resume
from trainer_fsdp_fix.hf.trainer.save_checkpoint import Checkpointer
from trainer_fsdp_fix.hf.trainer.shard_offer import ShardOffer
from trainer_fsdp_fix.hf.trainer.unattended.supervisor import Supervisor


class TrainerAdapter:
    """All that this package adds to a trainer, which keeps it as `_fsdp_safe`.

    Attributes:
        checkpointer: Saves checkpoints.
        evaluator: Keeps evaluations from changing the course of training.
        supervisor: Saves and stops between the steps of the last `train()`, by the clock, on request or after an error.
        registered_state: Checks and restores what `register_state` was given.
        remote: Connects the remote tier, if the settings name one.
        resume: Loads the checkpoint that `train()` was given, for as long as that call lasts.
        is_training: Whether our version of `train()` is running.
        own_loaders: Handles a subclass's `_load_*` overrides that never call `super()`.
        offer: After `train()`, lets `_save` on one rank turn a state dict of shards into whole tensors.
    """

    def __init__(self, trainer: Trainer, user_class: type, config: FSDPSafeConfig) -> None:
        self.context = TrainerContext(trainer, user_class, config, OutputDir(trainer), DataPosition(trainer))
        self.checkpointer = Checkpointer(self.context)
        self.evaluator = Evaluator(self.context)
        self.supervisor = Supervisor(self.context, self.checkpointer)
        self.registered_state = RegisteredState(self.context)
        self.remote = Remote(self.context)
        self.resume: Resume | None = None
        self.is_training = False
        self.own_loaders = OwnLoaders(self.context)
        self.offer: ShardOffer | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave connections, plans and buffers out of a pickled trainer, such as Ray Tune makes."""
        return attach_adapter, (self.context.trainer, self.context.user_class, self.context.config)

    @contextlib.contextmanager
    def training(self, resume_from: resume_argument.ResumeArgument, trial: Any) -> Iterator[str | None]:
        """Prepare for stock's `train()`, which the block calls. Yields the folder that it is to resume from."""
        context, trainer = self.context, self.context.trainer
        context.output_dir.trial = trial
        if self.offer:
            self.offer.withdraw()
            self.offer = None
        self.supervisor, self.checkpointer.owes_evaluation = Supervisor(context, self.checkpointer), False
        context.follow_model()
        if trainer.model is not None:  # The script's own forward pass may have left FSDP's root gathered.
            backend_of(context.wrapped).reshard()
        context.manager.background.wait_quietly()
        context.base.reset(as_loaded=not trainer.state.global_step)
        with contextlib.ExitStack() as stack:
            # A trial's folder is not known yet, so its first save claims it. So does any save that was not planned.
            owns_folder = trial is None and preflight.will_checkpoint(context)
            self.remote.connect(is_told_to_resume=bool(resume_from))
            if owns_folder:
                stack.enter_context(context.manager.folders.owning(context.output_dir.root))
            checkpoint, self.checkpointer.starting_point = resume_argument.open_requested(context, resume_from)
            self.resume = Resume(context, checkpoint, self.remote) if checkpoint else None
            context.manager.start(checkpoint)
            if checkpoint and owns_folder:
                context.manager.folders.restore_copies_beside(checkpoint, context.output_dir.root)
            stack.enter_context(signals.restored_on_error(trainer))
            stack.enter_context(patched_training_loop(trainer, resumes=bool(self.resume and self.resume.has_model)))
            if self.resume:
                stack.enter_context(self.resume.catching_up_on_evaluation())
            stack.enter_context(wrapping_ties_together(trainer.accelerator))
            stack.enter_context(self.checkpointer.hooks.training())
            try:
                with self.supervisor.supervising():
                    yield str(checkpoint.folder) if checkpoint else None
            except BaseException:
                self.remote.note_stop()
                raise
            finally:  # While our signal handlers are still installed, so that a SIGTERM cannot cut the save short.
                self.resume = None
                context.manager.background.wait_quietly()
                context.manager.log.flush()
        self.supervisor.exit_if_asked()
        self.offer = ShardOffer.after_training(context)

    @contextlib.contextmanager
    def running_loop(self, batch_size: int | None) -> Iterator[int | None]:
        """Surround the training loop, which `auto_find_batch_size` may run several times. Yields its batch size."""
        context, resume, args = self.context, self.resume, self.context.trainer.args
        if not (compat.IS_V5 or args.auto_find_batch_size):  # 4.57 would take the batch size from the checkpoint.
            batch_size = args.train_batch_size
        if resume and context.config.keep_global_batch:
            batch_size = resume.batch.keep(batch_size or compat.per_device_batch(context.trainer))
        self.supervisor.reset()
        context.data_position.reset(resume.data if resume else None)
        with self.registered_state.training():
            yield batch_size

    def resume_at(self, folder: str | None) -> Resume | None:
        """Return the current resume if it loads `folder`.

        A checkpoint that a subclass wrote in its own way gives `None`, and so is left to load in its own way.
        """
        if self.resume and self.resume.is_at(folder) and self.resume.has_model:
            return self.resume
        return None


def attach_adapter(trainer: Trainer, user_class: type, config: FSDPSafeConfig) -> TrainerAdapter:
    """Give a trainer a new adapter, and return it. `Trainer.__init__` need not have run yet."""
    adapter = vars(trainer)["_fsdp_safe"] = TrainerAdapter(trainer, user_class, config)
    return adapter
