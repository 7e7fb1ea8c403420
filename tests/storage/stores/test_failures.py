"""Each error names its cause and its remedy, and none repeats a secret."""

import contextlib
import datetime
import http.server
import os
import ssl
import sys
import threading

import pytest

from tests.support.buckets import Fault
from tests.support.stores import TOKEN, closed_port, error_body, in_rank, refusal
from trainer_fsdp_fix.storage.stores import client
from trainer_fsdp_fix.storage.stores.failures import Failure
from trainer_fsdp_fix.storage.stores.opening import OLDEST_OBSTORE, open_store
from trainer_fsdp_fix.storage.stores.redaction import redacted
from trainer_fsdp_fix.storage.stores.services import aws

ANSWERS = [
    (403, error_body("InvalidAccessKeyId"), "does not accept the credentials in AWS_ACCESS_KEY_ID"),
    (403, error_body("SignatureDoesNotMatch"), "(403 SignatureDoesNotMatch). Check them"),
    (400, error_body("ExpiredToken"), "have expired (400 ExpiredToken). Renew them"),
    (403, error_body("RequestTimeTooSkewed"), "Set the clock"),
    (301, error_body("PermanentRedirect"), "not in the region us-east-1. Set AWS_REGION to its region"),
    (400, error_body("AuthorizationHeaderMalformed", "<Region>eu-west-3</Region>"), "Set AWS_REGION to eu-west-3."),
    (404, error_body("NoSuchBucket"), "there is no such bucket"),
    (404, f"<html>No route for {TOKEN}</html>", "has refused the request (404). Check the URL, the endpoint"),
    (400, error_body("KMS.DisabledException"), "has refused the request (400 KMS.DisabledException)"),
    (429, "", "is overloaded or down (429)"),
]


@pytest.fixture(autouse=True)
def no_retries(monkeypatch):
    monkeypatch.setattr(client, "_RETRIES", 0)


def test_answers_of_the_store(bucket):
    def job():
        store = open_store(bucket.url)
        for status, text, expected in ANSWERS:
            bucket.inject(Fault(status, text=text))
            for action in (lambda: store.read("a"), lambda: store.objects("f"), lambda: store.replace("a", b"")):
                assert expected in refusal(action)

    in_rank(job)


def test_a_denial_names_the_permission(bucket):
    def job():
        store = open_store(bucket.url)
        return {
            "read s3:GetObject": refusal(lambda: list(store.stream("a", 0, 1))),
            "write s3:PutObject": refusal(lambda: store.create("a", iter([b"x"]), 1 << 30)),
            "list s3:ListBucket": refusal(store.folders),
            "delete s3:DeleteObject": refusal(lambda: store.delete(["a"])),
        }

    bucket.inject(Fault(403, text=error_body("AccessDenied")))
    for case, message in in_rank(job).items():
        verb, permission = case.split()
        assert message.startswith(f"cannot {verb} {bucket.url}")
        assert "access is denied (403 AccessDenied)" in message and message.endswith(f"need {permission}.")


def test_a_denial_of_one_object_in_a_request_to_delete_many(bucket):
    error = f"<Error><Key>run/a</Key><Code>AccessDenied</Code><Message>{TOKEN}</Message></Error>"
    bucket.inject(Fault(200, "DELETE", text=f"<DeleteResult>{error}</DeleteResult>"))
    assert "need s3:DeleteObject" in in_rank(lambda: refusal(lambda: open_store(bucket.url).delete(["a"])))


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (Fault(503, text=error_body("SlowDown")), "is overloaded or down (503"),
        (Fault(500), "has failed (500)"),
        (Fault(501, text=error_body("NotImplemented")), "the store has no conditional writes"),
        (Fault(409, text=error_body("ConditionalRequestConflict")), "another request was changing it"),
        (Fault("cut"), "failed or broke off"),
    ],
    ids=lambda value: getattr(value, "action", ""),
)
def test_a_conditional_write_that_fails(bucket, fault, expected):
    bucket.inject(fault)
    assert expected in in_rank(lambda: refusal(lambda: open_store(bucket.url).create_exclusively("a", b"")))


def test_an_answer_that_is_not_a_listing(bucket):
    bucket.inject(Fault(200, text=f"<html><p>Log in, {TOKEN}</html>"))
    assert in_rank(lambda: refusal(open_store(bucket.url).folders)).startswith(f"cannot list {bucket.url}: ")


def test_a_store_that_does_not_answer(bucket):
    bucket.inject(Fault("hold"))
    assert "did not answer in time" in in_rank(lambda: refusal(open_store(bucket.url, timeout=0.05).folders))


def test_a_refused_connection(bucket, monkeypatch):
    with closed_port() as address:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{address}")
        message = in_rank(lambda: refusal(open_store(bucket.url).folders))
    assert f"http://{address} refuses the connection" in message


def test_an_unknown_host(bucket):
    """From the words of the resolver, since a real look-up would leave this machine."""
    error = Exception('HTTP error: error sending request\n\nDebug source:\nConnectError("dns error", ...)')
    assert "not known to DNS" in Failure(error).explain("list", aws.connection_to(bucket.name))


def test_https_never_falls_back_to_http(bucket, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.endpoint.replace("http", "https"))
    assert "begin it with http://" in in_rank(lambda: refusal(open_store(bucket.url).folders))


@contextlib.contextmanager
def tls_server(certificate):
    """Runs in a rank. Answers each GET with `ok`, under a self-signed certificate that it writes to that path."""
    from ipaddress import ip_address

    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False)
    pem, key_file = serialization.Encoding.PEM, certificate.with_suffix(".key")
    certificate.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    key_file.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", "2")
            self.end_headers()
            self.wfile.write(b"ok")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key_file)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"https://127.0.0.1:{server.server_port}"


@pytest.mark.parametrize("name", ["AWS_CA_BUNDLE", "SSL_CERT_FILE"])
def test_a_private_certificate_and_the_remedy_for_it(bucket, tmp_path, name):
    def job():
        with tls_server(tmp_path / "ca.pem") as endpoint:
            os.environ["AWS_ENDPOINT_URL"] = endpoint
            message = refusal(lambda: open_store(bucket.url).read("a"))
            assert "is not trusted" in message and name in message
            os.environ[name] = str(tmp_path / "ca.pem")
            return open_store(bucket.url).read("a")

    assert in_rank(job) == b"ok"


def test_a_name_that_no_object_can_have(bucket):
    assert "cannot write" in in_rank(lambda: refusal(lambda: open_store(bucket.url).replace("a/../b", b"")))


def test_without_the_extra(bucket, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    assert "pip install 'trainer_fsdp_fix[remote]'" in refusal(lambda: open_store(bucket.url))


def test_with_an_old_obstore(bucket, monkeypatch, pytestconfig):
    oldest = ".".join(map(str, OLDEST_OBSTORE))
    assert f"obstore>={oldest}\n" in (pytestconfig.rootpath / "setup.cfg").read_text()
    monkeypatch.setattr("obstore.__version__", "0.8.2")
    assert f"needs obstore {oldest} or later, and this is 0.8.2" in refusal(lambda: open_store(bucket.url))


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("cannot use a-secret-value: no\n\nDebug source: more", "cannot use $AZURE_STORAGE_KEY: no"),
        (
            'invalid type: string "{\\"private_key\\": \\"abc\\"}", expected a map',
            "invalid type: string ..., expected a map",
        ),
        ("GET https://user:password@host/a?sig=abc failed", "GET ... failed"),
        ("it said <Error>abc</Error>", "it said"),
    ],
)
def test_redaction(monkeypatch, message, expected):
    monkeypatch.setenv("AZURE_STORAGE_KEY", "a-secret-value")
    assert redacted(message) == expected
