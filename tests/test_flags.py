"""Flags, variables and keys of argument files, as people write them."""

import pytest

from trainer_fsdp_fix import FSDPSafeConfig, bundled_config, flags


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"fsdp_safe_async_save": "False", "fsdp-safe-copies": " 3"}, {"async_save": False, "copies": 3}),
        ({"fsdp_safe_async_save": "AUTO", "fsdp_safe_timeout": "1e3"}, {"timeout": 1000}),
        ({"fsdp_safe_fallback": False, "fsdp_safe_export_dtype": "none"}, {"fallback": "never"}),
        (
            {"fsdp_safe_fallback": "ZeRO3", "fsdp_safe_allow_fresh_optimizer": "yes"},
            {"fallback": "zero3", "allow_fresh_optimizer": True},
        ),
        ({"fsdp_safe_fallback_gpus": ["L40S"], "fsdp_safe_timeout": None}, {"fallback_gpus": "L40S"}),
        ({"fsdp_safe_keep_every": "500", "fsdp_safe_keep_best": "none"}, {"keep_every": 500}),
    ],
)
def test_our_options(given, expected):
    assert flags.apply(flags.read(given), FSDPSafeConfig()) == FSDPSafeConfig(**expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: FSDPSafeConfig(export_type="bf16"), "Did you mean export_dtype?"),
        (lambda: FSDPSafeConfig(fallback="zero_2"), "Did you mean zero2?"),
        (lambda: FSDPSafeConfig(copies=0), "from 1 up"),
        (lambda: flags.read({"fsdp_safe_keep_resumable": "0"}), "from 1 up"),
        (lambda: flags.read({"fsdp_safe_keep_every": True}), "from 1 up"),
        (lambda: FSDPSafeConfig(timeout="soon"), "positive number"),
        (lambda: flags.from_environment({"FSDP_SAFE_COPYS": "2"}), "Did you mean fsdp_safe_copies?"),
        (lambda: flags.take_from(["--fsdp_safe_timeout", "--other"]), "needs a value"),
        (lambda: flags.read({"fsdp_safe": "maybe"}), "true or false"),
        (lambda: bundled_config("zero2-offload"), "Did you mean zero2_offload?"),
    ],
)
def test_mistakes_are_explained(make, message):
    with pytest.raises((TypeError, ValueError)) as caught:
        make()
    assert message in str(caught.value)


def test_a_scripts_own_option_that_begins_like_ours_is_left_alone():
    words = ["--fsdp_safetensors", "--fsdp-safety=high"]
    assert flags.take_from([*words, "--fsdp_safe"]) == ({"fsdp_safe": True}, words)
    assert flags.read({"fsdp_safetensors": True}) == flags.from_environment({"FSDP_SAFETENSORS": "1"}) == {}
