"""The connection to Google Cloud Storage. obstore finds the credentials as Google's own libraries do."""

from typing import Any

from obstore.store import GCSStore

from trainer_fsdp_fix.storage.stores.services.connection import Connection, Setting, checked_endpoint, variable

_CREDENTIAL_VARIABLES = (
    "GOOGLE_SERVICE_ACCOUNT_KEY",
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
    "GOOGLE_APPLICATION_CREDENTIALS",
)
_PERMISSIONS = {
    "read": "storage.objects.get",
    "write": "storage.objects.create and storage.objects.delete",  # Overwriting counts as deleting.
    "list": "storage.objects.list",
    "delete": "storage.objects.delete",
    "copy": "storage.objects.get and storage.objects.create",
}


def connection_to(bucket: str) -> Connection:
    """Return how to reach a bucket, or raise `RemoteError` if the variables are wrong."""
    config: dict[str, Any] = {"bucket": bucket}
    given, key = variable("GOOGLE_BASE_URL", "STORAGE_EMULATOR_HOST"), variable(*_CREDENTIAL_VARIABLES)
    if given and given.source == "STORAGE_EMULATOR_HOST":  # An emulator gets no credentials.
        config["skip_signature"] = True
        if "://" not in given.value:
            given = Setting(given.source, f"http://{given.value}")
    endpoint = checked_endpoint(given) if given else None
    if endpoint:
        config["base_url"] = endpoint
    return Connection(
        store_class=GCSStore,
        config=config,
        endpoint=endpoint,
        credentials=f"the credentials in {key.source}" if key else "the application default credentials",
        how_to_log_in="Set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`.",
        permissions=_PERMISSIONS,
    )
