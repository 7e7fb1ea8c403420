"""A small plain model with a tie, a shared module, a frozen weight and both kinds of buffer."""

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper


class Toy(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 3)
        self.blocks = nn.Sequential(*[nn.Linear(3, 3)] * 2)
        self.head = nn.Linear(3, 5)
        self.head.weight = self.embed.weight
        self.head.bias.requires_grad_(False)
        self.register_buffer("scale", torch.full((3,), 2.0))
        self.register_buffer("shift", torch.ones(3), persistent=False)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens) * self.scale + self.shift))


def wrapped(model):
    """The model inside the wrappers that need no process group. It changes `model`."""
    model.blocks = checkpoint_wrapper(model.blocks)
    return torch.compile(checkpoint_wrapper(model), backend="eager")


def step(model, optimizer):
    """Made-up gradients: where there is a GPU, `backward` starts threads, and ranks could no longer be forked."""
    for param in model.parameters():
        if param.requires_grad:
            param.grad = param.detach().cos()
    optimizer.step()
