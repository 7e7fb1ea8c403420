"""Telling URLs from folders."""

from pathlib import Path

import pytest

from trainer_fsdp_fix import urls


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("s3://bucket", "s3://bucket"),
        (" S3://bucket//a/b/\n", "s3://bucket/a/b"),
        (Path("gs://my_bucket/a"), "gs://my_bucket/a"),
        ("az://container/run #1, 50% é/me@lab:2", "az://container/run #1, 50% é/me@lab:2"),
    ],
)
def test_a_url_has_one_form(given, expected):
    assert urls.is_url(given)
    assert urls.location_of(given) == urls.location_of(expected) == expected


@pytest.mark.parametrize("given", ["out", "s3", "s3:bucket", "/mnt/s3://a", "./s3:/a", "run-12:30", "~/a", Path("a/b")])
def test_a_folder_becomes_absolute(given):
    assert not urls.is_url(given)
    assert urls.location_of(given) == str(Path(given).expanduser().absolute())


@pytest.mark.parametrize("given", [None, True, 3, b"s3://bucket"])
def test_other_values_are_no_urls(given):
    assert not urls.is_url(given)


@pytest.mark.parametrize("kind", [str, Path])
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("s3://key:hunter2@bucket/a", "no credentials"),
        ("s3://key:hunter2/with/slashes@bucket", "no credentials"),
        ("s3://hunter2@bucket", "no credentials"),
        ("az://container/a?sig=hunter2", "no credentials"),
        ("s3://localhost:9000/hunter2", "no credentials, host"),
        ("https://user:hunter2@host/bucket", "must begin with s3://"),
        ("simplecache::s3://key:hunter2@bucket", "must begin with s3://"),
        ("s3://bucket/../hunter2", "without . or .."),
        ("s3://bucket/a\nhunter2", "must have the form"),
        ("s3://hunter2 bucket", "must have the form"),
        ("s3://bucket/" + "hunter2/" * 120, "at most 900 bytes"),
    ],
)
def test_a_bad_url_is_refused_and_not_repeated(given, expected, kind):
    with pytest.raises(ValueError, match=expected) as raised:
        urls.location_of(kind(given))
    assert "hunter2" not in str(raised.value)


def test_a_url_needs_a_bucket():
    with pytest.raises(ValueError, match="s3://bucket/folder"):
        urls.location_of("s3://")


def test_split():
    assert urls.split("s3://bucket/a/b") == ("s3://bucket/a", "b")
    assert urls.split("s3://bucket/a") == ("s3://bucket", "a")
    assert urls.split("s3://bucket") == ("s3://bucket", "")
    assert urls.split("/mnt/a") == ("/mnt", "a")
