"""The launcher configs that come with the package."""

import pytest
from accelerate.commands.config.config_args import load_config_from_file

from trainer_fsdp_fix import bundled_config


@pytest.mark.parametrize("name", ["fsdp_one_node", "fsdp_multi_node"])
def test_no_setting_makes_accelerate_add_gloo_to_the_training_group(name):
    """That gloo would listen on the host name's address, which is a loopback one on many clusters."""
    settings = load_config_from_file(bundled_config(name)).fsdp_config
    assert (settings["fsdp_state_dict_type"], settings["fsdp_offload_params"]) == ("SHARDED_STATE_DICT", False)
