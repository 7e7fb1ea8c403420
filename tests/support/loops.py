"""A custom accelerate loop, run through or resumed."""

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from transformers import default_data_collator

from tests.support import models
from tests.support.backends import BACKENDS, accelerator_options, live_backend
from tests.support.device import allow_sharding
from trainer_fsdp_fix import load_state, save_state


class History:
    """A registered object that differs by rank."""

    def __init__(self):
        self.losses = []

    def state_dict(self):
        return {"losses": self.losses}

    def load_state_dict(self, state):
        self.losses = state["losses"]


class Loop:
    """Two models, each with its optimizer and scheduler. An epoch is two steps."""

    def __init__(self, backend, builders=(models.llama, models.Plain), shuffle=True, **options):
        allow_sharding()
        self.accelerator = accelerator = Accelerator(**accelerator_options(backend), **options)
        set_seed(0)
        self.parts, self.history = [], History()
        for build in builders:
            model = build()
            if BACKENDS[backend].version:
                accelerator.state.fsdp_plugin.transformer_cls_names_to_wrap = list(model._no_split_modules)
            if BACKENDS[backend].version == 1:
                model = accelerator.prepare(model)
            optimizer = bare = torch.optim.AdamW(model.parameters(), lr=1e-2)
            model, optimizer = accelerator.prepare(model, optimizer)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(bare, 0.8)
            accelerator.register_for_checkpointing(scheduler)
            self.parts.append((model, optimizer, scheduler))
            assert live_backend(model) == BACKENDS[backend].live
        size = 12 // accelerator.num_processes
        loader = torch.utils.data.DataLoader(models.rows(24), size, shuffle=shuffle, collate_fn=default_data_collator)
        self.loader = accelerator.prepare(loader)
        accelerator.register_for_checkpointing(self.history)

    def epoch(self):
        for batch in self.loader:
            for model, optimizer, scheduler in self.parts:
                loss = model(**batch)["loss"]
                self.accelerator.backward(loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                self.history.losses.append(loss.item())

    def outcome(self):
        return self.history.losses, torch.rand(()).item(), [models.logits_of(part[0]).tolist() for part in self.parts]


def through(backend, folder, **options):
    loop = Loop(backend, **options)
    loop.epoch()
    save_state(loop.accelerator, folder)
    loop.epoch()
    return loop.outcome()


def resumed(backend, folder, **options):
    loop = Loop(backend, **options)
    set_seed(5)
    load_state(loop.accelerator, folder)
    loop.epoch()
    return loop.outcome()
