"""Build a model on the meta device, shard it, and load ordinary weights without any rank holding all of them.

torchrun --nproc-per-node 2 examples/load_into_shards.py [MODEL]
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from trainer_fsdp_fix import load_pretrained, sharded_inference

name = sys.argv[1] if len(sys.argv) > 1 else "EleutherAI/pythia-14m"
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=torch.float32)
for block in [module for module in model.modules() if type(module).__name__ in model._no_split_modules]:
    fully_shard(block)
fully_shard(model)
load_pretrained(model, name)

tokenizer = AutoTokenizer.from_pretrained(name)
with sharded_inference(model.eval()):
    if dist.get_rank() == 0:  # The other ranks wait at the end of the block, and send their shards when needed.
        prompt = tokenizer("The capital of France is", return_tensors="pt").to(device)
        print(tokenizer.decode(model.generate(**prompt, max_new_tokens=8, pad_token_id=tokenizer.eos_token_id)[0]))
dist.destroy_process_group()
