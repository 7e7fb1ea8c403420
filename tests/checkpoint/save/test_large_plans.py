"""Plans for 1,024 ranks, which the benchmark's simulation makes with the real code."""

from benchmarks import simulation


def test_under_tensor_parallelism_the_manifest_has_no_record_for_each_row_or_rank():
    def manifest_size(layers):
        sizes = simulation.LLAMA_70B | {"num_hidden_layers": layers}
        return simulation.simulate(sizes, tp_size=8)["bytes of the manifest"]

    # A layer has 27 tensors. A record for each rank would take over a megabyte.
    assert manifest_size(3) - manifest_size(2) < 40_000
