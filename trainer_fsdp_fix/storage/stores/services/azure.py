"""The connection to Azure Blob Storage. It takes the variables of the `az` command besides obstore's own."""

from typing import Any

from obstore.store import AzureStore

from trainer_fsdp_fix.errors import RemoteError
from trainer_fsdp_fix.storage.stores.services.connection import (
    Connection,
    Setting,
    checked_endpoint,
    is_true,
    variable,
)

_CONNECTION_STRING = "AZURE_STORAGE_CONNECTION_STRING"
# For each of obstore's settings, its name in a connection string, and its variables.
_SETTINGS = {
    "account_name": ("accountname", "AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT"),
    "account_key": ("accountkey", "AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_ACCESS_KEY", "AZURE_STORAGE_KEY"),
    "sas_key": ("sharedaccesssignature", "AZURE_STORAGE_SAS_TOKEN", "AZURE_STORAGE_SAS_KEY"),
    "endpoint": ("blobendpoint", "AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT", "AZURE_STORAGE_SERVICE_ENDPOINT"),
}
_PERMISSIONS = {
    verb: f"the role Storage Blob Data Contributor, or `{letters}` in a SAS"
    for verb, letters in {"read": "r", "write": "cw", "list": "l", "delete": "d", "copy": "rcw"}.items()
}


def connection_to(container: str) -> Connection:
    """Return how to reach a container, or raise `RemoteError` if the variables are wrong."""
    fields = _connection_string()
    given = {}
    for name, (field, *variables) in _SETTINGS.items():
        if found := Setting(_CONNECTION_STRING, fields[field]) if fields.get(field) else variable(*variables):
            given[name] = found
    config: dict[str, Any] = {name: found.value for name, found in given.items()} | {"container_name": container}
    if "endpoint" in given:
        config["endpoint"] = checked_endpoint(given["endpoint"])
    if fields.get("usedevelopmentstorage", "").lower() == "true" or is_true("AZURE_STORAGE_USE_EMULATOR"):
        config["use_emulator"] = True
    elif "account_name" not in config:
        config["account_name"] = _account_in(config.get("endpoint"))
    elif "endpoint" not in config and fields.get("endpointsuffix"):
        address = f"https://{config['account_name']}.blob.{fields['endpointsuffix']}"
        config["endpoint"] = checked_endpoint(Setting(_CONNECTION_STRING, address))
    key = given.get("account_key") or given.get("sas_key")
    return Connection(
        store_class=AzureStore,
        config=config,
        endpoint=config.get("endpoint"),
        credentials=f"the credentials in {key.source}" if key else "the credentials of this job's Azure identity",
        how_to_log_in=f"Set AZURE_STORAGE_KEY, AZURE_STORAGE_SAS_TOKEN or {_CONNECTION_STRING}.",
        permissions=_PERMISSIONS,
    )


def _connection_string() -> dict[str, str]:
    """Return the fields of `AccountName=...;AccountKey=...`, by their names in lower case."""
    given = variable(_CONNECTION_STRING)
    fields = [field.partition("=") for field in given.value.split(";")] if given else []
    return {name.strip().lower(): value.strip() for name, _, value in fields}


def _account_in(endpoint: str | None) -> str:
    """Return the account of `https://account.blob...`. A connection string with a SAS names it only there."""
    account, found, _ = (endpoint or "").partition("://")[2].partition(".blob.")
    if not found:
        raise RemoteError(f"the storage account is not known. Set AZURE_STORAGE_ACCOUNT or {_CONNECTION_STRING}.")
    return account
