"""Hashes tensors on their own device, so that those on a GPU need not be copied to the host."""

from collections.abc import Iterable, Sequence

import torch
import xxhash

from trainer_fsdp_fix.sharding.tensors import as_bytes

# The 32-bit words that a GPU hashes at a time. That takes 16 bytes of its memory for each.
_WORDS = 1 << 21


def fingerprint_of(tensors: Iterable[torch.Tensor]) -> int:
    """Return a number that changes with any bit of these tensors. It also depends on the kind of their device."""
    digest, on_gpus = xxhash.xxh3_128(), dict[torch.device, list[torch.Tensor]]()
    for tensor in tensors:
        if tensor.is_cpu:
            digest.update(as_bytes(tensor).numpy().data)
        else:
            on_gpus.setdefault(tensor.device, []).append(tensor)
    for on_one in on_gpus.values():
        digest.update(weighted_sums(on_one).cpu().numpy().data)
    return int(digest.intdigest())


def weighted_sums(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return, for each chunk of some tensors on one device, the sum of its words times fixed random factors.

    A plain sum would miss that values have changed places. The factors are odd, so no single change can wrap to zero.
    """
    device = tensors[0].device
    generator = torch.Generator(device).manual_seed(0)
    factors = torch.randint(1 << 62, (_WORDS,), generator=generator, device=device) | 1
    sums = []
    for tensor in tensors:
        words = as_bytes(tensor)
        if len(words) % 4 == words.storage_offset() % 4 == 0:
            words = words.view(torch.int32)
        elif tensor.element_size() == 2:
            words = words.view(torch.int16)
        sums += [(chunk * factors[: len(chunk)]).sum() for chunk in words.split(_WORDS)]
    return torch.stack(sums)
