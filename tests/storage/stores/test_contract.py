"""What `Store` promises, of a bucket and of a folder alike."""

import functools
import random
import shutil

import pytest

from tests.support.buckets import Fault
from tests.support.stores import error_body, in_rank, refusal
from trainer_fsdp_fix.storage.stores.opening import open_store
from trainer_fsdp_fix.storage.threads import for_each

MIB = 1 << 20
ODD_NAMES = ["a b", "a#b", "100%", "%41", "a+b", "a?b=c&d", "größe-模型", "[x]{y}~*", "sub folder/a'b"]


@pytest.fixture(params=["bucket", "folder"])
def location(request, tmp_path, monkeypatch):
    from trainer_fsdp_fix.storage.stores import bucket

    monkeypatch.setattr(bucket, "_PART", 5 * MIB)  # S3's smallest.
    root = request.getfixturevalue("bucket").url if request.param == "bucket" else tmp_path
    return f"{root}/my run #1, 50% é"


def with_store(test):
    """Runs the body of a test in a rank, with the store at `location`."""

    def job(location):
        store = open_store(location, timeout=30)
        store.prepare()
        test(store)

    def wrapped(location):
        in_rank(functools.partial(job, location))

    return wrapped


def pieces(data, size=3 * MIB):
    return (data[start : start + size] for start in range(0, len(data), size))


@with_store
def test_odd_names_come_back_as_they_are(store):
    tags = {name: store.create(f"a #%é/{name}", iter([name.encode()]), len(name.encode())) for name in ODD_NAMES}
    assert store.folders() >= {"a #%é"}
    assert store.objects("a #%é") == {name: (len(name.encode()), tags[name]) for name in ODD_NAMES}
    for name in ODD_NAMES:
        assert store.copy(f"a #%é/{name}", f"copy/{name}", len(name.encode()))
        assert store.read(f"copy/{name}") == name.encode()
    store.delete([f"a #%é/{name}" for name in ODD_NAMES])
    assert store.objects("a #%é") == {}
    assert "a #%é" not in store.folders()


@with_store
def test_a_listing_holds_only_its_own_folder(store):
    for path in ("checkpoint-1/a", "checkpoint-10/b", "top"):
        store.replace(path, b"x")
    assert list(store.objects("checkpoint-1")) == ["a"]
    assert store.objects("absent") == {}
    assert {name for name in store.folders() if not name.startswith(".")} == {"checkpoint-1", "checkpoint-10"}


@with_store
def test_an_empty_object(store):
    tag = store.create("f/empty", iter([]), 0)
    assert store.objects("f") == {"empty": (0, tag)}
    assert store.read("f/empty") == b""
    assert list(store.stream("f/empty", 0, 0)) == []


@with_store
def test_an_object_of_several_parts(store):
    data = random.Random(0).randbytes(10 * MIB + 1)
    tag = store.create("f/large", pieces(data), len(data))
    assert store.objects("f") == {"large": (len(data), tag)}
    assert b"".join(store.stream("f/large", 0, len(data))) == data
    assert b"".join(store.stream("f/large", 5 * MIB - 2, 5 * MIB + 2)) == data[5 * MIB - 2 : 5 * MIB + 2]


@with_store
def test_a_range_ends_with_the_object(store):
    store.replace("f/a", b"abc")
    assert b"".join(store.stream("f/a", 1, 10)) == b"bc"
    assert list(store.stream("f/a", 5, 10)) == []


@with_store
def test_chunks_may_come_from_the_store_itself(store):
    store.replace("f/a", data := bytes(5 * MIB + 1))
    assert store.create("f/b", store.stream("f/a", 0, len(data)), len(data))
    assert store.read("f/b") == data


@with_store
def test_a_failing_stream_leaves_nothing_and_keeps_its_error(store):
    def failing(size):
        yield from pieces(bytes(size))
        raise error

    for size in (10, 6 * MIB):
        for error in (FileNotFoundError("a local file"), ValueError("a checksum")):
            with pytest.raises(type(error)) as raised:
                store.create("f/a", failing(size), size)
            assert raised.value is error
    assert [found for folder in store.folders() for found in store.objects(folder)] == []


@with_store
def test_only_replace_overwrites(store):
    tag = store.create("f/a", iter([b"first"]), 5)
    assert store.create("f/a", iter([b"other"]), 5) is None
    assert not store.create_exclusively("f/a", b"other")
    assert (store.read("f/a"), store.objects("f")["a"].tag) == (b"first", tag)
    store.replace("f/a", b"second")
    assert store.read("f/a") == b"second"
    assert store.objects("f")["a"] != (5, tag)


@with_store
def test_a_copy_outlives_its_source(store):
    store.replace("f/a", b"first")
    tag = store.copy("f/a", "g/a", 5)
    store.replace("f/a", b"second")
    assert (store.read("g/a"), store.objects("g")) == (b"first", {"a": (5, tag)})
    assert store.copy("f/absent", "g/b", 5) is None


@with_store
def test_what_is_absent_can_be_deleted_and_not_read(store):
    for_each(["f/a", "f/b", "f/c"], lambda path: store.replace(path, b"x"), 3)
    store.delete([])
    store.delete(["f/a", "f/absent", "f/c"])
    assert list(store.objects("f")) == ["b"]
    with pytest.raises(FileNotFoundError):
        store.read("f/a")
    with pytest.raises(FileNotFoundError):
        list(store.stream("f/a", 0, 1))


def every_operation(store):
    return [
        store.folders,
        lambda: store.objects("f"),
        lambda: store.read("f/a"),
        lambda: list(store.stream("f/a", 0, 1)),
        lambda: store.replace("f/a", b"x"),
        lambda: store.create_exclusively("f/a", b"x"),
        lambda: store.copy("f/a", "f/b", 1),
        lambda: store.delete(["f/a"]),
    ]


def test_an_unmounted_folder_is_an_error_and_not_empty(tmp_path):
    store = open_store(str(tmp_path / "mount/run"))
    (tmp_path / "mount").mkdir()
    store.prepare()
    shutil.rmtree(tmp_path / "mount/run")
    for operation in every_operation(store):
        assert "is mounted" in refusal(operation)
    assert "not mounted" in refusal(open_store(str(tmp_path / "mount/team/run")).prepare)
    assert list((tmp_path / "mount").iterdir()) == []


def test_a_missing_bucket_is_an_error_and_not_empty(bucket):
    messages = in_rank(lambda: list(map(refusal, every_operation(open_store(f"s3://{bucket.name}-not/run")))))
    assert all("there is no such bucket" in message for message in messages), messages


def test_a_passing_failure_is_retried(bucket):
    bucket.inject(Fault(503, times=1))
    assert in_rank(lambda: open_store(bucket.url).create_exclusively("a", b"x"))


@pytest.mark.parametrize("may_abort", [True, False])
def test_a_failing_stream_aborts_its_parts(bucket, may_abort):
    def failing():
        yield b"x"
        raise ValueError("a checksum")

    def job():
        with pytest.raises(ValueError, match="a checksum"):
            open_store(bucket.url).create("a", failing(), 100 * MIB)

    if not may_abort:
        bucket.inject(Fault(403, "DELETE", text=error_body("AccessDenied")))
    in_rank(job)
    assert ("Uploads" not in bucket.client.list_multipart_uploads(Bucket=bucket.name)) == may_abort
