"""A seeded sample of the sweep over options. `make sweep` runs all of it."""

import random

import pytest

from tests.sweeps import options

pytestmark = pytest.mark.training

# The others need packages or compiled ops that only `make sweep` sets up, or are cases that stock cannot train.
SAMPLED_FROM = {
    name: case
    for name, case in options.all_cases().items()
    if name.endswith(("sgd", "adagrad", "rmsprop", "radam", "shared parameter", "column-major"))
    or any(word in name for word in ("round robin", "alignment", "stage3_", "bf16"))
}
CHOSEN = [
    *random.Random(0).sample(sorted(SAMPLED_FROM), 5),
    "zero3 hpZ, partly frozen",
    "fsdp2 optim=adagrad",
    "zero2 0-d",
    "fsdp1 permuted",
]


@pytest.mark.parametrize("name", CHOSEN)
@pytest.mark.slow_cases("zero3 hpZ, partly frozen", "hybrid column-major")
def test_resumes_opens_and_moves(tmp_path, name):
    assert options.try_case(tmp_path, options.all_cases()[name]) == "exact, and moves"
