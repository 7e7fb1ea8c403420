"""Fine-tunes a pretrained model on two FSDP ranks, stops, resumes on another number, and generates from the result.

python examples/demo.py [--model NAME] [--output FOLDER]
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback, TrainingArguments

from trainer_fsdp_fix import FSDPSafeTrainer

STEPS, STOP, GLOBAL_BATCH, LENGTH = 12, 6, 6, 64


class StopHalfway(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop |= state.global_step == STOP


def python_manual(tokenizer) -> Dataset:
    """Python's own help texts, cut into sequences of equal length."""

    def cut(batch):
        tokens = [token for row in tokenizer(batch["text"], verbose=False)["input_ids"] for token in row]
        rows = [tokens[start : start + LENGTH] for start in range(0, len(tokens) - LENGTH, LENGTH)]
        return {"input_ids": rows, "labels": rows}

    return Dataset.from_dict({"text": list(topics.values())}).map(cut, batched=True, remove_columns="text")


def train(name: str, folder: Path, stage: str, use_cpu: bool) -> None:
    """Runs on each rank."""
    logging.getLogger("transformers.trainer_fsdp_fix").setLevel(logging.INFO)
    ranks = int(os.environ["WORLD_SIZE"])
    os.environ["FSDP_VERSION"] = "2"  # transformers 4.57 reads this; 5.x takes FSDP2 by default.
    fsdp = True if transformers.__version__ >= "5" else "full_shard auto_wrap"
    args = TrainingArguments(
        str(folder),
        **({"fsdp": fsdp} if ranks > 1 else {}),
        use_cpu=use_cpu,
        max_steps=STEPS,
        per_device_train_batch_size=GLOBAL_BATCH // ranks,
        learning_rate=3e-5,
        warmup_steps=3,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=3,
        save_steps=3,
        save_total_limit=2,
        load_best_model_at_end=stage != "stop",
        metric_for_best_model="loss",
        disable_tqdm=True,
        report_to=[],
    )
    tokenizer = AutoTokenizer.from_pretrained(name)
    data = python_manual(tokenizer).train_test_split(test_size=24, seed=0)
    trainer = FSDPSafeTrainer(
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        args,
        data_collator=transformers.default_data_collator,
        train_dataset=data["train"],
        eval_dataset=data["test"],
        processing_class=tokenizer,
        callbacks=[StopHalfway()] if stage == "stop" else [],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train(resume_from_checkpoint=stage == "resume")
    trainer.save_state()
    trainer.accelerator.end_training()


def compare(name: str, output: Path) -> None:
    use_cpu = torch.cuda.device_count() < 2
    other_ranks = 3 if use_cpu or torch.cuda.device_count() > 2 else 1
    for title, folder, stage, ranks in (
        ("An uninterrupted run", "whole", "whole", 2),
        (f"The same run, stopped at step {STOP}", "resumed", "stop", 2),
        ("Resumed", "resumed", "resume", other_ranks),
    ):
        print(f"\n== {title}, on {ranks} {'CPU ranks' if use_cpu else 'GPUs'}", flush=True)
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        options = ["--model", name, "--output", str(output / folder), "--stage", stage, *["--cpu"] * use_cpu]
        quiet = {"OMP_NUM_THREADS": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        subprocess.run([*launcher, f"--nproc-per-node={ranks}", __file__, *options], env=quiet | os.environ, check=True)

    states = [json.loads((output / folder / "trainer_state.json").read_text()) for folder in ("whole", "resumed")]
    whole, resumed = ({entry["step"]: entry["loss"] for entry in s["log_history"] if "loss" in entry} for s in states)
    print("\nstep  uninterrupted    resumed")
    for step, loss in whole.items():
        note = f"   <- resumed here on {other_ranks} ranks" if step == STOP + 1 else ""
        print(f"{step:4}  {loss:13.5f}  {resumed[step]:9.5f}{note}")

    best = states[1]["best_model_checkpoint"]
    tokenizer, model = AutoTokenizer.from_pretrained(best), AutoModelForCausalLM.from_pretrained(best)
    prompt = tokenizer("A class definition", return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=30, repetition_penalty=1.3, pad_token_id=tokenizer.eos_token_id)
    print(f"\nPlain transformers, from {Path(best).name}: {tokenizer.decode(tokens[0])!r}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="EleutherAI/pythia-14m", help="a causal language model on the Hub or on disk"
    )
    parser.add_argument("--output", type=Path, help="where to keep the checkpoints (default: delete them afterwards)")
    parser.add_argument("--stage", help=argparse.SUPPRESS)
    parser.add_argument("--cpu", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.stage:
        train(options.model, options.output, options.stage, options.cpu)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            compare(options.model, options.output or Path(scratch))
