"""Deals the files of a transfer out to the ranks."""

from collections import Counter
from collections.abc import Collection, Mapping

# What a request costs besides its bytes, so that the many small files are spread too.
_BYTES_PER_REQUEST = 1 << 20


def deal(sizes: Mapping[str, int], candidates: Mapping[str, Collection[int]]) -> dict[str, int]:
    """Give each file, from the largest down, to that of its `candidates` which has the least to do so far."""
    loads: Counter[int] = Counter()
    dealt = {}
    for path in sorted(sizes, key=lambda path: (-sizes[path], path)):
        dealt[path] = min(candidates[path], key=loads.__getitem__)
        loads[dealt[path]] += sizes[path] + _BYTES_PER_REQUEST
    return dealt
