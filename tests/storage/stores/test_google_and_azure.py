"""The variables and errors of GCS and Azure. The S3 server stands in for both, and gives their documented answers."""

import base64
import json

import pytest

from tests.support.buckets import Fault
from tests.support.stores import error_body, forget_variables, in_rank, refusal, set_variables
from trainer_fsdp_fix.storage.stores.opening import open_store
from trainer_fsdp_fix.storage.stores.services import azure

SIGNATURE = "the-signature-of-a-sas"
AZURE_KEY = base64.b64encode(b"the key of an account").decode()
GOOGLE_KEY = {"private_key": SIGNATURE, "private_key_id": "", "client_email": "", "disable_oauth": True}


@pytest.fixture(autouse=True)
def stand_in(home, bucket, monkeypatch):
    """Static keys for both, and all their addresses on loopback."""
    forget_variables(monkeypatch, "AZURE", "GOOGLE_", "SERVICE_ACCOUNT", "STORAGE_EMULATOR_HOST", "IDENTITY_")
    address = bucket.endpoint.removeprefix("http://")
    set_variables(monkeypatch, GCE_METADATA_HOST=address, GCE_METADATA_IP=address, GOOGLE_BASE_URL=bucket.endpoint)
    set_variables(monkeypatch, GOOGLE_SERVICE_ACCOUNT_KEY=json.dumps(GOOGLE_KEY))
    set_variables(monkeypatch, AZURE_MSI_ENDPOINT=bucket.endpoint, AZURE_STORAGE_ENDPOINT=bucket.endpoint)
    set_variables(monkeypatch, AZURE_STORAGE_ACCOUNT="account", AZURE_STORAGE_SAS_TOKEN=f"?sv=1&sig={SIGNATURE}")


@pytest.mark.parametrize(
    ("scheme", "no_object", "no_bucket", "permission"),
    [("gs", "NoSuchKey", "NoSuchBucket", "storage.objects.get"), ("az", "BlobNotFound", "ContainerNotFound", "`r`")],
)
def test_only_a_missing_object_is_not_found(bucket, scheme, no_object, no_bucket, permission):
    def job():
        store = open_store(f"{scheme}://{bucket.name}/run")

        def read(status, code):
            bucket.inject(Fault(status, text=error_body(code, SIGNATURE)))
            return refusal(lambda: store.read("a"), [SIGNATURE])

        with pytest.raises(FileNotFoundError):
            read(404, no_object)
        assert "there is no such bucket or container" in read(404, no_bucket)
        assert "there is no such bucket or container" in refusal(lambda: store.delete(["a"]), [SIGNATURE])
        assert permission in read(403, "AuthorizationPermissionMismatch")
        assert "does not accept the credentials in " in read(401, "AuthenticationRequired")

    in_rank(job)


def test_gcs_goes_on_deleting_after_a_missing_object(bucket):
    bucket.inject(Fault(404, "DELETE run/a", text=error_body("NoSuchKey")), Fault(204, "DELETE run/b"))
    in_rank(lambda: open_store(f"gs://{bucket.name}/run").delete(["a", "b"]))
    assert bucket.requests("DELETE run/b")


def test_a_bare_404_to_a_delete_is_looked_into(bucket):
    def job():
        store = open_store(f"az://{bucket.name}/run")
        bucket.inject(Fault(404, "GET", text=error_body("BlobNotFound")), Fault(404))
        store.delete(["a"])
        bucket.inject(Fault(404, "GET", text=error_body("ContainerNotFound")), Fault(404))
        return refusal(lambda: store.delete(["a"]), [SIGNATURE])

    assert "there is no such bucket or container" in in_rank(job)


def test_a_gcs_emulator(bucket, monkeypatch):
    from trainer_fsdp_fix.storage.stores.services import google

    set_variables(monkeypatch, GOOGLE_BASE_URL=None, STORAGE_EMULATOR_HOST=bucket.endpoint.removeprefix("http://"))
    expected = {"bucket": "b", "base_url": bucket.endpoint, "skip_signature": True}
    assert google.connection_to("b").config == expected


def test_a_sas_is_sent(bucket):
    bucket.inject(Fault(403))
    in_rank(lambda: refusal(open_store(f"az://{bucket.name}").folders, [SIGNATURE]))
    assert bucket.requests(f"GET .*sig={SIGNATURE}")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            f"DefaultEndpointsProtocol=https;AccountName=me;AccountKey={AZURE_KEY};EndpointSuffix=localhost",
            {"account_name": "me", "account_key": AZURE_KEY, "endpoint": "https://me.blob.localhost"},
        ),
        (
            "BlobEndpoint=https://me.blob.localhost/; SharedAccessSignature=sv=1&sig=a%3D;",
            {"account_name": "me", "sas_key": "sv=1&sig=a%3D", "endpoint": "https://me.blob.localhost"},
        ),
        ("UseDevelopmentStorage=true", {"use_emulator": True}),
    ],
)
def test_connection_strings(monkeypatch, text, expected):
    forget_variables(monkeypatch, "AZURE_STORAGE")
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
    connection = azure.connection_to("c")
    assert connection.config == expected | {"container_name": "c"}
    assert AZURE_KEY not in repr(connection)


@pytest.mark.parametrize(
    ("scheme", "variables", "expected"),
    [
        ("az", {"AZURE_STORAGE_ACCOUNT": None}, "Set AZURE_STORAGE_ACCOUNT"),
        ("az", {"AZURE_STORAGE_KEY": f"{SIGNATURE}!"}, "Invalid Access Key"),
        ("az", {"AZURE_STORAGE_ENDPOINT": f"http://127.0.0.1/?sig={SIGNATURE}"}, "AZURE_STORAGE_ENDPOINT holds"),
        ("gs", {"GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(json.dumps(GOOGLE_KEY))}, "Unable to decode service account"),
        (
            "gs",
            {"GOOGLE_SERVICE_ACCOUNT_KEY": None, "GOOGLE_SERVICE_ACCOUNT": json.dumps(GOOGLE_KEY, indent=1)},
            "$GOOGLE_SERVICE_ACCOUNT",
        ),
    ],
)
def test_variables_that_do_not_work(monkeypatch, scheme, variables, expected):
    set_variables(monkeypatch, **variables)
    assert expected in in_rank(lambda: refusal(lambda: open_store(f"{scheme}://bucket"), [SIGNATURE]))
