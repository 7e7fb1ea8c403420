"""The connection to S3, or to a store with its API. As in AWS's own tools, variables win over the profile."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from obstore.store import S3Store

from trainer_fsdp_fix.errors import RemoteError
from trainer_fsdp_fix.storage.stores.services.aws_profile import Profile, current_profile
from trainer_fsdp_fix.storage.stores.services.connection import Connection, checked_endpoint, is_true, variable

_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
# With one of these, obstore gets a role's credentials from somewhere other than the machine's metadata service.
_ROLE_VARIABLES = (
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)
_PERMISSIONS = {
    "read": "s3:GetObject",
    "write": "s3:PutObject",
    "list": "s3:ListBucket",
    "delete": "s3:DeleteObject",
    "copy": "s3:GetObject and s3:PutObject",
}


def connection_to(bucket: str) -> Connection:
    """Return how to reach a bucket, or raise `RemoteError` if the variables or the profile are wrong."""
    profile = current_profile()
    region, endpoint = _region(profile), _endpoint(profile)
    config: dict[str, Any] = {"bucket": bucket, "region": region}
    address = endpoint
    if address is None and any(name in os.environ for name in _ENDPOINT_VARIABLES):
        address = f"https://s3.{region}.amazonaws.com"  # obstore would use a variable that is empty or to be ignored.
    if profile and profile.has_bucket_in_host:
        config["virtual_hosted_style_request"] = True
        address = address and address.replace("://", f"://{bucket}.", 1)
    if address:
        config["aws_endpoint_url_s3"] = address
    credentials, provider = _credentials(profile)
    return Connection(
        store_class=S3Store,
        config=config,
        credential_provider=provider,
        endpoint=endpoint,
        certificates=_certificates(profile),
        credentials=credentials,
        how_to_log_in=_how_to_log_in(profile),
        permissions=_PERMISSIONS,
    )


def _region(profile: Profile | None) -> str:
    given = variable("AWS_REGION", "AWS_DEFAULT_REGION") or (profile.setting("region") if profile else None)
    if given is None:
        return "us-east-1"
    if not re.fullmatch(r"[\w-]+", given.value, re.ASCII):
        raise RemoteError(f"{given.source} is not the name of a region. Give one such as eu-west-1.")
    return given.value


def _endpoint(profile: Profile | None) -> str | None:
    if variable("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"):
        is_ignored = is_true("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS")
    else:
        is_ignored = profile is not None and profile.ignores_endpoints
    given = variable(*_ENDPOINT_VARIABLES) or (profile.endpoint if profile else None)
    return None if is_ignored or given is None else checked_endpoint(given)


def _certificates(profile: Profile | None) -> bytes | None:
    given = variable("AWS_CA_BUNDLE") or (profile.setting("ca_bundle") if profile else None)
    if given is None:
        return None
    try:
        return Path(given.value).expanduser().read_bytes()
    except OSError as error:
        raise RemoteError(f"the file that {given.source} names cannot be read: {error.strerror}.") from None


def _credentials(profile: Profile | None) -> tuple[str, Callable[[], Any] | None]:
    """Return where the credentials come from, and a function that gives them unless obstore is to find them."""
    if is_true("AWS_SKIP_SIGNATURE"):
        return "anonymous requests (AWS_SKIP_SIGNATURE)", None
    if keys := _keys_in_variables():
        return "the credentials in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY", lambda: keys
    if profile is None and (named := variable("AWS_PROFILE", "AWS_DEFAULT_PROFILE")):
        raise RemoteError(f"{named.source} is set, and profiles are read by boto3. Install it: pip install boto3")
    if profile and profile.has_credentials():
        return profile.describe_credentials(), profile.credentials
    if is_true("AWS_EC2_METADATA_DISABLED") and not variable(*_ROLE_VARIABLES):  # obstore would ask all the same.
        raise RemoteError(f"there are no credentials. {_how_to_log_in(profile)}")
    return "the credentials of this machine's role", None


def _keys_in_variables() -> dict[str, str | None] | None:
    key_id, secret = variable("AWS_ACCESS_KEY_ID"), variable("AWS_SECRET_ACCESS_KEY")
    token = variable("AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN")
    if key_id is None and secret is None:
        return None
    if key_id is None or secret is None:
        raise RemoteError("only one of AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY is set. Set both, or neither.")
    for given in (key_id, secret, token):
        if given and not (given.value.isascii() and given.value.isprintable()):
            raise RemoteError(f"{given.source} holds a line break or another character that no key has. Set it anew.")
    return {
        "access_key_id": key_id.value,
        "secret_access_key": secret.value,
        "token": token.value if token else None,
        "expires_at": None,
    }


def _how_to_log_in(profile: Profile | None) -> str:
    other_way = "name a profile in AWS_PROFILE" if profile else "install boto3 to use the profiles in ~/.aws"
    return f"Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or {other_way}."
