"""Tells the URL of an object store from the path of a folder."""

import os
import re

SCHEMES = ("s3", "gs", "az")

# `Path("s3://bucket")` has only one slash left, and fsspec chains schemes as in `simplecache::s3://bucket`.
_URL = re.compile(r"([a-z][a-z0-9+.:-]*[a-z0-9])://?(.*)", re.IGNORECASE | re.DOTALL)
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,254}")
_LONGEST = 900  # S3 allows a key 1,024 bytes, and a checkpoint's files add theirs.


def is_url(value: object) -> bool:
    """Return whether a value is meant as a URL, whether or not it is a valid one."""
    return isinstance(value, str | os.PathLike) and _URL.fullmatch(os.fspath(value).strip()) is not None


def refuse_as_folder(value: object, name: str, advice: str) -> None:
    """Raise `ValueError` if the argument `name` is a URL, of which `Path` would make a local folder such as `s3:`."""
    if is_url(value):
        raise ValueError(f"{name} is a URL, and must be a folder. {advice}")


def location_of(value: str | os.PathLike[str]) -> str:
    """Return a URL as `scheme://bucket/prefix`, or a folder's absolute path.

    Raises:
        ValueError: If it is not a valid URL. The message does not repeat it, since it may hold a secret.
    """
    match = _URL.fullmatch(os.fspath(value).strip())
    if match is None:
        return os.path.abspath(os.path.expanduser(value))
    scheme, rest = match[1].lower(), match[2]
    if scheme not in SCHEMES:
        raise ValueError(
            "a URL must begin with s3://, gs:// or az://, followed by the bucket. The address of a server goes into "
            "the store's variables, such as AWS_ENDPOINT_URL."
        )
    bucket, *parts = rest.split("/")
    if "?" in rest or "@" in bucket or ":" in bucket:
        raise ValueError(
            "a URL must hold no credentials, host or query, since it is logged. Give those in the store's variables, "
            "such as AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL."
        )
    parts = [part for part in parts if part]
    if not _BUCKET.fullmatch(bucket) or not rest.isprintable() or {".", ".."}.intersection(parts):
        raise ValueError(f"a URL must have the form {scheme}://bucket/folder, without . or .. in it.")
    if len(rest.encode()) > _LONGEST:
        raise ValueError(f"a URL must have at most {_LONGEST} bytes.")
    return "/".join((f"{scheme}://{bucket}", *parts))


def split(location: str) -> tuple[str, str]:
    """Return the parent and the last part of what `location_of` has returned. A bucket has no last part."""
    if is_url(location) and location.count("/") == 2:
        return location, ""
    return os.path.split(location)
