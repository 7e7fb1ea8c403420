"""A custom accelerate loop in which each node saves to a folder of its own, and resumes from it.

Run this on each node, with the node's number as `--machine_rank`:

    accelerate launch --config_file examples/private_disks.yaml --machine_rank 0 --main_process_ip HOST \\
        examples/private_disks.py checkpoints [--resume]
"""

import argparse
import os
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn

from trainer_fsdp_fix import enable_cpu_sharding, load_state, save_state

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--resume", action="store_true", help="start from the state after epoch 1")
options = parser.parse_args()

if not torch.cuda.is_available():
    enable_cpu_sharding()  # Otherwise accelerate would ignore the FSDP settings on CPU ranks.
accelerator = Accelerator()
folder = options.folder / f"node-{os.environ['GROUP_RANK']}"

set_seed(0)
inputs = torch.randn(64, 16)
loader = torch.utils.data.DataLoader(list(zip(inputs, inputs.sum(1, keepdim=True), strict=True)), 4, shuffle=True)
model = accelerator.prepare(nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 1)))
optimizer, loader = accelerator.prepare(torch.optim.AdamW(model.parameters(), lr=1e-2), loader)
accelerator.print(f"strategy: {model.sharding_strategy.name}")

if options.resume:
    load_state(accelerator, folder)
for epoch in range(2 if options.resume else 1, 3):
    for features, target in loader:
        loss = nn.functional.mse_loss(model(features), target)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    accelerator.print(f"epoch {epoch}: loss {loss.item()}")
    if epoch == 1:
        save_state(accelerator, folder)
accelerator.end_training()
