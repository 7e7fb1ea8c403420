"""Buckets on the server of `s3_server`, as a test sees them.

Only ranks may use obstore, since a process that was forked after its first use hangs in it. The test itself has boto3.
"""

import contextlib
import dataclasses
import functools
import json
import os
import re
import secrets
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import boto3

SECRET_KEY = "the-secret-key-of-the-tests"


@contextlib.contextmanager
def running_server():
    command = [sys.executable, str(Path(__file__).with_name("s3_server.py"))]
    variables = os.environ | {"PYTHONSAFEPATH": "1"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def variables_for(endpoint):
    return {
        "AWS_ACCESS_KEY_ID": "the-key-id-of-the-tests",
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_METADATA_ENDPOINT": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


@dataclasses.dataclass
class Fault:
    """What the server does to the requests that match `pattern`: to `times` of them, once `after` have passed.

    A request reads like `PUT run/checkpoint-3/config.json?`. The other methods are GET, HEAD, POST, COPY and DELETE.
    The action is a status to answer with, or one of these:

    - `hold`: wait until the faults are set anew, and then carry the request out.
    - `cut`: close the connection instead.
    - `cut answer`: carry it out, and close the connection half way through the answer.
    - `kill`: send SIGKILL to `pids` instead, and cut all later requests.
    """

    action: int | str
    pattern: str = ""
    after: int = 0
    times: int | None = None
    text: str = ""
    pids: tuple = ()


@functools.cache
def _client(endpoint, process):
    keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test"}
    return _session().client("s3", "us-east-1", endpoint_url=endpoint, **keys)


@functools.cache
def _session():
    return boto3.Session()


class Bucket:
    """`url` is its folder `run`, and paths are relative to that. A rank may call the methods too."""

    def __init__(self, endpoint):
        self.endpoint, self.name = endpoint, f"test-{secrets.token_hex(6)}"
        self.url = f"s3://{self.name}/run"
        self.client.create_bucket(Bucket=self.name)

    @property
    def client(self):
        return _client(self.endpoint, os.getpid())

    def paths(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix="run/")
        return sorted(one["Key"].removeprefix("run/") for page in pages for one in page.get("Contents", ()))

    def checkpoints(self):
        """The folders that have a manifest."""
        return [path.partition("/")[0] for path in self.paths() if path.endswith("/fsdp_safe.json")]

    def read(self, path):
        return self.client.get_object(Bucket=self.name, Key=f"run/{path}")["Body"].read()

    def write(self, path, data):
        self.client.put_object(Bucket=self.name, Key=f"run/{path}", Body=data)

    def delete(self, path):
        self.client.delete_object(Bucket=self.name, Key=f"run/{path}")

    def flip_a_byte(self, path):
        data = bytearray(self.read(path))
        data[-5] ^= 1
        self.write(path, bytes(data))

    def download(self, folder, target):
        """What `aws s3 cp --recursive` does."""
        for path in self.paths():
            if path.startswith(f"{folder}/"):
                file = target / path.removeprefix(f"{folder}/")
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(self.read(path))
        return target

    def inject(self, *faults):
        """Replace the bucket's faults."""
        data = json.dumps([dataclasses.asdict(fault) for fault in faults]).encode()
        urllib.request.urlopen(
            urllib.request.Request(f"{self.endpoint}/_faults/{self.name}", data, method="PUT")
        ).close()

    def heal(self):
        self.inject()

    def requests(self, pattern=""):
        """The log, in which each request has its `line`, its `fault`, and the bytes `sent` and `received`."""
        with urllib.request.urlopen(f"{self.endpoint}/_log/{self.name}") as answer:
            return [record for record in json.load(answer) if re.match(pattern, record["line"])]

    def await_request(self, pattern):
        """Return once such a request has come, even if it is being held."""
        deadline = time.monotonic() + 60
        while not self.requests(pattern):
            assert time.monotonic() < deadline, f"no request {pattern}"
            time.sleep(0.02)
