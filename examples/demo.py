"""Fine-tune a pretrained model on two FSDP ranks, then resume from its halfway checkpoint on two ranks and on three.

    python examples/demo.py [--model NAME] [--output FOLDER]

The resume on two ranks must equal the uninterrupted run bit for bit, or this script fails. The one on three ranks
drifts a little, and a run on three ranks with no checkpoint shows that the resume is not the cause.
"""

import argparse
import filecmp
import logging
import multiprocessing
import os
import sys
import tempfile
import uuid
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from torch.distributed.launcher import LaunchConfig, elastic_launch

import trainer_fsdp_fix

STEPS = 12
HALFWAY = 6
GLOBAL_BATCH = 6  # Two and three ranks both divide it, so every run sees the same samples at each step.
SEQUENCE_LENGTH = 64
EVAL_ROWS = 12

Losses = dict[int, float]  # The training loss by step.


def python_manual(tokenizer) -> list[dict[str, list[int]]]:
    """Return Python's own help texts as token sequences of equal length."""
    tokens = [token for text in tokenizer(list(topics.values()), verbose=False)["input_ids"] for token in text]
    starts = range(0, len(tokens) - SEQUENCE_LENGTH, SEQUENCE_LENGTH)
    rows = [tokens[start : start + SEQUENCE_LENGTH] for start in starts]
    return [{"input_ids": row, "labels": row} for row in rows]


def train(model_name: str, folder: Path, use_cpu: bool, resume_from: Path | None, saves: bool) -> Losses:
    """Train up to the last step and return the losses. Every rank runs this."""
    logging.getLogger("transformers.trainer_fsdp_fix").setLevel(logging.INFO)
    transformers.logging.disable_progress_bar()
    os.environ["FSDP_VERSION"] = "2"  # transformers 4.57 reads this; 5.x uses FSDP2 by default.
    strategy = "steps" if saves else "no"
    args = transformers.TrainingArguments(
        str(folder),
        fsdp=True if transformers.__version__ >= "5" else "full_shard auto_wrap",
        use_cpu=use_cpu,
        full_determinism=not use_cpu,  # Some GPU kernels would otherwise differ between any two runs.
        max_steps=STEPS,
        per_device_train_batch_size=GLOBAL_BATCH // int(os.environ["WORLD_SIZE"]),
        per_device_eval_batch_size=2,
        learning_rate=3e-5,
        warmup_steps=3,
        logging_steps=1,
        eval_strategy=strategy,
        eval_steps=HALFWAY,
        save_strategy=strategy,
        save_steps=HALFWAY,
        load_best_model_at_end=saves,
        disable_tqdm=True,
        report_to=[],
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    rows = python_manual(tokenizer)
    trainer = trainer_fsdp_fix.FSDPSafeTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32),
        args,
        data_collator=transformers.default_data_collator,
        train_dataset=rows[EVAL_ROWS:],
        eval_dataset=rows[:EVAL_ROWS],
        processing_class=tokenizer,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=resume_from)
    trainer.accelerator.end_training()
    return {entry["step"]: entry["loss"] for entry in trainer.state.log_history if "loss" in entry}


def launch(
    title: str, ranks: int, model_name: str, folder: Path, *, resume_from: Path | None = None, saves: bool = True
) -> Losses:
    """Run `train` in new processes, as `torchrun --standalone` would, and return rank 0's losses."""
    use_cpu = torch.cuda.device_count() < 3
    print(f"\n== {title}, on {ranks} {'CPU ranks' if use_cpu else 'GPUs'}", flush=True)
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=ranks,
        run_id=uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=0,
        # A fork server imports transformers once for all ranks, but CUDA does not survive a fork.
        start_method="spawn" if torch.cuda.is_available() else "forkserver",
    )
    return elastic_launch(config, train)(model_name, folder, use_cpu, resume_from, saves)[0]


def print_losses(uninterrupted: Losses, resumed: Losses, resumed_on_three: Losses, always_on_three: Losses) -> None:
    """Print the loss of the uninterrupted run at each step, and how far each other run is from it."""
    print(f"\n{'':21}Difference from the uninterrupted run")
    print(f"step  uninterrupted  {'resumed on 2':>12}  {'resumed on 3':>12}  {'3, no checkpoint':>16}")
    for step, loss in uninterrupted.items():
        same, other, control = (f"{run[step] - loss:.2g}" for run in (resumed, resumed_on_three, always_on_three))
        if step <= HALFWAY:  # The resumed runs start after this step.
            same = other = "-"
        print(f"{step:4}  {loss:13.6f}  {same:>12}  {other:>12}  {control:>16}")


def largest_difference(first: Losses, second: Losses) -> float:
    return max(abs(first[step] - second[step]) for step in first)


def require_exact(expected: Losses, found: Losses, expected_checkpoint: Path, found_checkpoint: Path) -> None:
    """Exit with an error unless two runs have the same losses, and the same bytes of weights and optimizer state."""
    if found != expected:
        sys.exit("The resume is not exact: its losses differ from the uninterrupted run's.")
    for path in expected_checkpoint.rglob("*.safetensors"):
        name = path.relative_to(expected_checkpoint)
        if not filecmp.cmp(path, found_checkpoint / name, shallow=False):
            sys.exit(f"The resume is not exact: {name} differs from the uninterrupted run's.")


def generate(checkpoint: Path) -> str:
    """Continue a prompt with a checkpoint, using transformers alone."""
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    prompt = tokenizer("A class definition", return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=30, repetition_penalty=1.3, pad_token_id=tokenizer.eos_token_id)
    return tokenizer.decode(tokens[0], clean_up_tokenization_spaces=False)


def compare(model_name: str, output: Path) -> None:
    halfway, last = output / f"uninterrupted/checkpoint-{HALFWAY}", f"checkpoint-{STEPS}"
    resuming = f"Resumed from its checkpoint-{HALFWAY}"
    uninterrupted = launch("An uninterrupted run", 2, model_name, output / "uninterrupted")
    resumed = launch(resuming, 2, model_name, output / "resumed", resume_from=halfway)
    resumed_on_three = launch(resuming, 3, model_name, output / "resumed-on-three", resume_from=halfway)
    always_on_three = launch("From the start, with no checkpoint", 3, model_name, output / "three", saves=False)

    print_losses(uninterrupted, resumed, resumed_on_three, always_on_three)
    require_exact(uninterrupted, resumed, output / "uninterrupted" / last, output / "resumed" / last)
    print(
        "\nResumed on 2 ranks: bit for bit. Every loss, the final weights and the optimizer state are identical.\n"
        f"Resumed on 3 ranks: the loss drifts by up to {largest_difference(uninterrupted, resumed_on_three):.2g}. "
        f"With no checkpoint at all, 3 ranks drift by up to {largest_difference(uninterrupted, always_on_three):.2g}.\n"
        "Three ranks sum the same gradients in another order, which rounds differently, and training amplifies that.\n"
        "A model with dropout also draws other masks."
    )
    text = generate(output / "resumed-on-three" / last)
    print(f"\nPlain transformers, from the {last} that 3 ranks saved: {text!r}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--model", default="EleutherAI/pythia-14m", help="a causal language model on the Hub or on disk"
    )
    parser.add_argument("--output", type=Path, help="where to keep the checkpoints (default: delete them afterwards)")
    options = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # One thread for each rank, as under torchrun.
    multiprocessing.set_forkserver_preload(["transformers.trainer"])
    with tempfile.TemporaryDirectory() as scratch:
        compare(options.model, options.output or Path(scratch))
