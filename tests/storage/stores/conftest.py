import pytest

from tests.support.stores import set_variables


@pytest.fixture
def home(bucket, tmp_path, monkeypatch):
    """An empty `~/.aws`. Clients still have the variables of `bucket`, and would ask only its server for a role."""
    folder = tmp_path / ".aws"
    folder.mkdir()
    set_variables(monkeypatch, HOME=tmp_path, BOTO_CONFIG=folder / "boto")
    set_variables(monkeypatch, AWS_CONFIG_FILE=None, AWS_SHARED_CREDENTIALS_FILE=None)
    set_variables(monkeypatch, AWS_EC2_METADATA_SERVICE_ENDPOINT=bucket.endpoint)
    return folder
