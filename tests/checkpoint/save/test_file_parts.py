"""Several ranks write one file."""

import sys

import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from tests.support.ranks import run
from tests.support.remote_jobs import Job
from trainer_fsdp_fix.checkpoint.save.coverage import Coverage
from trainer_fsdp_fix.checkpoint.save.file_parts import FilePart, deal_files
from trainer_fsdp_fix.checkpoint.save.writes import SliceEntry, TensorFile
from trainer_fsdp_fix.formats.safetensors_file import encode_header
from trainer_fsdp_fix.sharding.region import covers_once
from trainer_fsdp_fix.sharding.shard import TensorKey, TensorSpec
from trainer_fsdp_fix.storage.checksum import BLOCK

TENSORS = st.lists(
    st.tuples(st.sampled_from([torch.float32, torch.bfloat16, torch.int8]), st.integers(1, BLOCK)),
    min_size=1,
    max_size=6,
)


def file_of(path, tensors):
    specs = {f"{path}{n}": TensorSpec(dtype, (numel,)) for n, (dtype, numel) in enumerate(tensors)}
    return TensorFile.of(path, [SliceEntry.whole(name, spec, TensorKey("model", name)) for name, spec in specs.items()])


@given(st.lists(TENSORS, min_size=1, max_size=4), st.lists(st.sampled_from("abc"), min_size=1, max_size=8))
def test_the_parts_make_up_the_file_and_its_writers_are_on_one_host(contents, hosts):
    files = [file_of(f"file{n}", tensors) for n, tensors in enumerate(contents)]
    dealt = deal_files(files, Coverage({}, {}, {}), range(len(hosts)), dict(enumerate(hosts)))
    for file in files:
        writers = dealt[file.path]
        assert len({hosts[rank] for rank in writers}) == 1
        parts = [FilePart.of(file, index, len(writers)) for index in range(len(writers))]
        assert b"".join(part.header for part in parts) == encode_header(file.specs)
        assert covers_once([part.span for part in parts], parts[-1].span.stop)
        for part in parts:
            assert part.span.start % BLOCK == 0
            assert 0 < part.span.numel == len(part.header) + sum(entry.spec.nbytes for entry in part.entries)
        for entry in file.entries:
            pieces = [one.region for part in parts for one in part.entries if one.key == entry.key]
            assert covers_once(pieces, entry.spec.numel)


def test_two_ranks_write_one_model_file_that_plain_safetensors_reads(tmp_path, monkeypatch):
    numel, shard = BLOCK // 4 + 1000, Job._shard

    def distinct(self, key, value):
        found = shard(self, key, value)
        found.data.view(torch.int32).copy_(torch.arange(found.region.start, found.region.stop))
        return found

    def job():
        modes = []
        sys.addaudithook(lambda event, about: event == "open" and modes.append((str(about[0]), about[1])))
        with Job(tmp_path / "a", tmp_path / "remote", numel=numel) as job:  # The upload checks the checksums.
            job.save(1)
        return any(path.endswith("model.safetensors") and mode == "r+" for path, mode in modes)

    monkeypatch.setattr(Job, "_shard", distinct)
    assert run(job) == [True, True]
    weight = load_file(tmp_path / "remote/checkpoint-1/model.safetensors")["weight"]
    assert torch.equal(weight.view(torch.int32), torch.arange(numel, dtype=torch.int32))
