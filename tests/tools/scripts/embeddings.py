"""Trains a sentence-transformers model, and knows nothing of this package. Arguments: a JSON file of settings."""

import json
import sys
from pathlib import Path

import torch
from datasets import load_dataset
from peft import LoraConfig
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import set_seed

settings = json.loads(Path(sys.argv[1]).read_text())
base, data, has_lora = settings.pop("base"), settings.pop("data"), settings.pop("lora")
set_seed(0)
model = SentenceTransformer(base, device="cpu")
if has_lora:
    model.add_adapter(LoraConfig(r=3, target_modules=["query", "value"], lora_dropout=0.1))
pairs = load_dataset("json", data_files=data, split="train")
args = SentenceTransformerTrainingArguments(**settings)
loss = MultipleNegativesRankingLoss(model)
trainer = SentenceTransformerTrainer(model, args, pairs, pairs.select(range(8)), loss)
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.save_model()
trainer.model_wrapped.eval()
with torch.no_grad():
    live = trainer.model_wrapped(model.preprocess(["t3 t4 t5"]))["sentence_embedding"]
if args.should_save:
    torch.save(live, Path(args.output_dir, "live.pt"))
