"""AWS's variables and profiles. Tests of their precedence send nothing; the others talk to the server on loopback."""

import http.server
import json
import os
import re
import sys
import threading
from datetime import datetime, timedelta, timezone

import pytest

from tests.support.buckets import Fault
from tests.support.stores import in_rank, refusal, set_variables
from trainer_fsdp_fix.storage.stores.opening import open_store
from trainer_fsdp_fix.storage.stores.services import aws, aws_profile

NO_KEYS = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}
SECRET = "a-secret-in-a-file"


def keys(profile, key_id):
    return f"[{profile}]\naws_access_key_id = {key_id}\naws_secret_access_key = {SECRET}\n"


def connection():
    return aws.connection_to("bucket")


def key_id():
    return connection().credential_provider()["access_key_id"]


def signing_server():
    """Runs in a rank. Returns the endpoint of a server that answers each GET with the key and region that signed it."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            signer = re.search(r"Credential=([^/]+)/\d+/([^/]+)", self.headers.get("Authorization", ""))
            words = [*signer.groups(), self.headers.get("x-amz-security-token")] if signer else []
            self.send_response(200)
            self.send_header("Content-Length", str(len(body := json.dumps(words).encode())))
            self.end_headers()
            self.wfile.write(body)

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def signer_of(store):
    return json.loads(store.read("a"))


def test_precedence_of_keys(home, monkeypatch):
    (home / "credentials").write_text(keys("default", "default-key") + keys("lab", "lab-key"))
    set_variables(monkeypatch, AWS_PROFILE="lab")
    assert key_id() == os.environ["AWS_ACCESS_KEY_ID"]
    set_variables(monkeypatch, AWS_ACCESS_KEY_ID="", AWS_SECRET_ACCESS_KEY="")
    assert key_id() == "lab-key"
    set_variables(monkeypatch, AWS_PROFILE=None)
    assert key_id() == "default-key"


def test_precedence_of_regions(home, monkeypatch):
    (home / "config").write_text("[default]\nregion = of-profile\n")
    set_variables(monkeypatch, AWS_REGION="first", AWS_DEFAULT_REGION="second")
    for name, expected in {"AWS_REGION": "first", "AWS_DEFAULT_REGION": "second"}.items():
        assert connection().config["region"] == expected
        monkeypatch.setenv(name, "")
    assert connection().config["region"] == "of-profile"
    (home / "config").unlink()
    assert connection().config["region"] == "us-east-1"


def test_precedence_of_endpoints_is_that_of_boto3(home, bucket, monkeypatch):
    import boto3

    def check(name):
        theirs = boto3.Session().client("s3").meta.endpoint_url
        assert connection().config["aws_endpoint_url_s3"] == theirs == f"{bucket.endpoint}/{name}"

    profile = f"[default]\nendpoint_url = {bucket.endpoint}/profile\n"
    services = f"services = mine\n[services mine]\ns3 =\n  endpoint_url = {bucket.endpoint}/services\n"
    (home / "config").write_text(profile + services)
    set_variables(monkeypatch, AWS_ENDPOINT_URL_S3=f"{bucket.endpoint}/s3", AWS_ENDPOINT_URL=f"{bucket.endpoint}/all")
    check("s3")
    set_variables(monkeypatch, AWS_ENDPOINT_URL_S3=None)
    check("all")
    set_variables(monkeypatch, AWS_ENDPOINT_URL=None)
    check("services")
    (home / "config").write_text(profile)
    check("profile")


def test_settings_that_change_the_endpoint(home, monkeypatch):
    (home / "config").write_text("[default]\ns3 =\n  addressing_style = virtual\n")
    set_variables(monkeypatch, AWS_ENDPOINT_URL="http://localhost:1")
    assert connection().config["aws_endpoint_url_s3"] == "http://bucket.localhost:1"
    set_variables(monkeypatch, AWS_IGNORE_CONFIGURED_ENDPOINT_URLS="true")
    assert connection().endpoint is None
    assert connection().config["aws_endpoint_url_s3"].startswith("https://bucket.s3.us-east-1.")


def test_a_profile_gives_keys_region_and_endpoint(home, monkeypatch):
    def job():
        endpoint = signing_server()
        (home / "config").write_text(f"[profile lab]\nregion = eu-west-3\nendpoint_url = {endpoint}\n")
        assert connection().config["aws_endpoint_url_s3"] == endpoint
        return signer_of(open_store("s3://bucket"))

    (home / "credentials").write_text(keys("lab", "lab-key"))
    set_variables(monkeypatch, **NO_KEYS, AWS_PROFILE="lab", AWS_REGION=None, AWS_ENDPOINT_URL=None)
    assert in_rank(job) == ["lab-key", "eu-west-3", None]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"AWS_ACCESS_KEY_ID": "pasted\n", "AWS_SESSION_TOKEN": ""}, ["pasted", "us-east-1", None]),
        ({"AWS_ACCESS_KEY_ID": "key", "AWS_SESSION_TOKEN": "token"}, ["key", "us-east-1", "token"]),
        ({"AWS_SKIP_SIGNATURE": "true"}, []),
    ],
)
def test_variables_need_no_boto3(bucket, monkeypatch, variables, expected):
    def job():
        sys.modules["boto3"] = None
        os.environ["AWS_ENDPOINT_URL_S3"] = signing_server()
        return signer_of(open_store(bucket.url))

    set_variables(monkeypatch, **variables)
    assert in_rank(job) == expected


def process_profile(home):
    """The default profile gets what the returned file holds, from a program."""
    (home / "config").write_text(f"[default]\ncredential_process = cat {home / 'issued'}\n")
    return home / "issued"


def issued(key_id, minutes):
    end = (datetime.now(timezone.utc) + timedelta(minutes=minutes)).isoformat()
    return json.dumps({"Version": 1, "AccessKeyId": key_id, "SecretAccessKey": SECRET, "Expiration": end})


@pytest.mark.parametrize("source", ["credential_process", "file"])
def test_a_running_store_takes_new_credentials(home, monkeypatch, source):
    file = process_profile(home) if source == "credential_process" else home / "credentials"

    def issue(key_id):
        file.write_text(issued(key_id, minutes=5) if source == "credential_process" else keys("default", key_id))

    def job():
        os.environ["AWS_ENDPOINT_URL"] = signing_server()
        issue("first")
        store = open_store("s3://bucket")
        first = signer_of(store)[0]
        issue("second")
        second = signer_of(store)[0]
        file.write_text(f"broken {SECRET}")
        message = refusal(lambda: store.read("a"), [SECRET])
        issue("third")
        return [first, second, signer_of(store)[0]], message

    set_variables(monkeypatch, **NO_KEYS)
    monkeypatch.setattr(aws_profile, "_LIFETIME", timedelta(0))  # As if a minute passed between requests.
    signers, message = in_rank(job)
    assert signers == ["first", "second", "third"]
    assert re.match(r"cannot read s3://bucket/a: (the credential_process .* gave no|\S+ cannot be parsed)", message)


def test_credentials_are_not_kept_beyond_their_end(home, monkeypatch):
    process_profile(home).write_text(issued("key", minutes=16))
    set_variables(monkeypatch, **NO_KEYS)
    assert connection().credential_provider()["expires_at"] < datetime.now(timezone.utc) + timedelta(minutes=10)


SSO = "sso_start_url = {endpoint}\nsso_region = us-east-1\n"
ROLE = "sso_account_id = 123456789012\nsso_role_name = trainer\n"


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("[profile other]\n", "there is no AWS profile lab"),
        (f"aws_secret_access_key = {SECRET}\n", "config cannot be parsed"),
        ("[profile lab]\naws_access_key_id = key\n", "lacks aws_secret_access_key"),
        ("[profile lab]\n", "there are no credentials. Set AWS_ACCESS_KEY_ID"),
        (f"[profile lab]\n{SSO}{ROLE}", "Run: aws sso login --profile lab"),
        (f"[profile lab]\nsso_session = s\n{ROLE}[sso-session s]\n{SSO}", "Run: aws sso login --profile lab"),
        (f"[profile lab]\ncredential_process = cat /{SECRET}\n", "the credential_process of the AWS profile lab gave"),
        ("[profile lab]\nrole_arn = arn\nmfa_serial = arn\n", "asks for an MFA code"),
        (keys("profile lab", "key") + "ca_bundle = /absent\n", "that ca_bundle of the AWS profile lab names cannot be"),
    ],
)
def test_a_profile_that_does_not_work(home, bucket, monkeypatch, config, expected):
    (home / "config").write_text(config.format(endpoint=bucket.endpoint))
    set_variables(monkeypatch, **NO_KEYS, AWS_PROFILE="lab")
    assert expected in in_rank(lambda: refusal(lambda: open_store(bucket.url).folders(), [SECRET]))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (NO_KEYS, "there are no credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or install boto3"),
        (NO_KEYS | {"AWS_PROFILE": "lab"}, "AWS_PROFILE is set, and profiles are read by boto3. Install it"),
        (NO_KEYS | {"AWS_EC2_METADATA_DISABLED": None}, "there are no credentials, and this machine has no role"),
        ({"AWS_ACCESS_KEY_ID": None}, "Set both, or neither"),
        ({"AWS_SESSION_TOKEN": f"{SECRET}\nmore"}, "AWS_SESSION_TOKEN holds a line break"),
        ({"AWS_REGION": "us east"}, "AWS_REGION is not the name of a region"),
        ({"AWS_ENDPOINT_URL": f"http://user:{SECRET}@{{address}}"}, "AWS_ENDPOINT_URL holds a user, a password"),
        ({"AWS_ENDPOINT_URL_S3": "{address}"}, "AWS_ENDPOINT_URL_S3 is not a URL"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:99999"}, "AWS_ENDPOINT_URL is not a URL"),
        ({"AWS_UNSIGNED_PAYLOAD": "maybe"}, "failed to parse $AWS_UNSIGNED_PAYLOAD as boolean"),
        ({"AWS_SERVER_SIDE_ENCRYPTION": SECRET}, "$AWS_SERVER_SIDE_ENCRYPTION"),
    ],
)
def test_variables_that_do_not_work(home, bucket, monkeypatch, variables, expected):
    def job():
        sys.modules["boto3"] = None
        return refusal(lambda: open_store(bucket.url).folders(), [SECRET])

    address = bucket.endpoint.removeprefix("http://")
    set_variables(monkeypatch, **{name: value and value.format(address=address) for name, value in variables.items()})
    assert expected in in_rank(job)


def test_a_metadata_service_without_a_role_is_not_a_missing_object(home, bucket, monkeypatch):
    bucket.inject(Fault(404, "PUT latest/"))
    set_variables(monkeypatch, **NO_KEYS, AWS_EC2_METADATA_DISABLED=None)
    for name in ("AWS_METADATA_ENDPOINT", "AWS_EC2_METADATA_SERVICE_ENDPOINT"):
        monkeypatch.setenv(name, f"{bucket.endpoint}/{bucket.name}")
    assert "there are no credentials" in in_rank(lambda: refusal(lambda: open_store(bucket.url).read("a")))
