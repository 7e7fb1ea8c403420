"""The examples, through real launchers."""

import re
import shutil
import sys

from tests.support.commands import ACCELERATE, call
from tests.support.ranks import free_port


def test_demo():
    output = call([sys.executable, "examples/demo.py"], CUDA_VISIBLE_DEVICES="")
    assert "Training with FSDP2 on 2 ranks" in output
    assert "Training with FSDP2 on 3 ranks" in output
    assert "Loaded the best model from" in output
    losses = [tuple(map(float, row)) for row in re.findall(r"^ +\d+ +(\d\.\d+) +(\d\.\d+)", output, re.MULTILINE)]
    assert len(losses) == 12
    differences = [abs(whole - resumed) for whole, resumed in losses]
    assert max(differences[:8]) < 1e-4
    assert max(differences) < 0.02  # This model amplifies the rounding of another order of summation.
    assert re.search("from checkpoint-12: .A class definition.{30}", output)


def test_hybrid_shard_with_a_folder_for_each_node(tmp_path):
    def on_two_nodes(*options):
        launch = [*ACCELERATE, "--config_file", "examples/private_disks.yaml", "--main_process_port", free_port()]
        commands = [[*launch, "--machine_rank", n, "examples/private_disks.py", tmp_path, *options] for n in range(2)]
        output = call(*commands, CUDA_VISIBLE_DEVICES="")
        assert "strategy: HYBRID_SHARD" in output
        return re.findall("epoch 2: loss .*", output)[0]

    whole = on_two_nodes()
    shutil.rmtree(tmp_path / "node-0")
    assert on_two_nodes("--resume") == whole
