"""`Failure`: what an error of obstore means, and what the user can do about it.

obstore's message holds the request's URL and the whole answer, and those can hold keys, signatures and tokens. So an
explanation repeats only the answer's status and code, and the error itself is never passed on.
"""

import re

from trainer_fsdp_fix.storage.stores.base import NO_CONDITIONAL_WRITES
from trainer_fsdp_fix.storage.stores.redaction import redacted
from trainer_fsdp_fix.storage.stores.services.connection import Connection

# The codes in the answers of S3, Google Cloud Storage and Azure.
_NO_OBJECT = ("NoSuchKey", "BlobNotFound")
_NO_BUCKET = ("NoSuchBucket", "ContainerNotFound")
_EXPIRED = ("ExpiredToken", "TokenRefreshRequired")
_WRONG_KEY = (
    "InvalidAccessKeyId",
    "SignatureDoesNotMatch",
    "InvalidToken",
    "InvalidSecurity",
    "AuthenticationFailed",
    "InvalidAuthenticationInfo",
)
_WRONG_REGION = ("PermanentRedirect", "IllegalLocationConstraintException", "InvalidRegion")

# Where obstore asks for the credentials of a machine, and where it exchanges others for a token.
_METADATA_PATHS = ("/latest/api/token", "/latest/meta-data/", "/computeMetadata/", "/metadata/identity/")
_TOKEN_PATHS = ("/oauth2/", "oauth2.googleapis.com", "Action=AssumeRoleWithWebIdentity")


class Failure:
    """An error of obstore, parsed.

    Attributes:
        status: The HTTP status, if there was an answer.
        code: The store's name for the error, such as `NoSuchKey`, if it gave one.
    """

    def __init__(self, error: BaseException) -> None:
        self._kind, self._text = type(error).__name__, str(error)
        # The second forms are those of one object's failure in a request to delete many.
        status = self._find(r"status code: (\d{3})") or self._find(r"\(code: (\d{3})\)")
        self.status = int(status) if status else None
        self.code = self._find(r"<Code>([A-Za-z][\w.]{2,50})</Code>") or self._find(r"\(code: ([A-Za-z]{3,50})\)")

    @property
    def is_absent(self) -> bool:
        """Whether the store has said that the object does not exist. A bare 404 may be a proxy's, or a bucket's."""
        return self.code in _NO_OBJECT

    @property
    def is_present(self) -> bool:
        """Whether a conditional write has found an object. S3's 409 only says that another write was under way."""
        return self._kind == "AlreadyExistsError" and (self.status != 409 or self.code == "BlobAlreadyExists")

    def explain(self, verb: str, connection: Connection) -> str:
        """Return the cause and the remedy, for a request that was to `read`, `write`, `list`, `delete` or `copy`."""
        return (
            self._of_credentials(connection)
            or self._of_region(connection)
            or self._of_answer(verb, connection)
            or self._of_network(connection)
            or f"{self.summary()}. Check the store's variables."
        )

    def summary(self) -> str:
        """Return obstore's own words, without anything that might be a secret."""
        return redacted(re.sub(r"^Generic \w+ error: ", "", self._text)) or self._kind

    def _of_credentials(self, connection: Connection) -> str | None:
        """Explain a failure that came before the request to the store."""
        if "External AWS credential provider" in self._text and (ours := self._find(r"RemoteError: (.*)")):
            return ours
        url = self._find(r"Error performing [A-Z]+ (\S+)") or ""
        if any(path in url for path in _METADATA_PATHS):
            return f"there are no credentials, and this machine has no role that gives any. {connection.how_to_log_in}"
        if any(path in url for path in _TOKEN_PATHS) or "token request" in self._text:
            return f"no token was given for {connection.credentials}{self._answer}. {connection.how_to_log_in}"
        return None

    def _of_region(self, connection: Connection) -> str | None:
        right = self._find(r"<Region>([a-z0-9-]{2,30})</Region>") or self._find(r"expecting '([a-z0-9-]{2,30})'")
        is_wrong = right or self.code in _WRONG_REGION or "redirect without LOCATION" in self._text
        if not is_wrong or "region" not in connection.config:
            return None
        region = right or f"its region, which `aws s3api head-bucket --bucket {connection.config['bucket']}` shows"
        return f"the bucket is not in the region {connection.config['region']}. Set AWS_REGION to {region}."

    def _of_answer(self, verb: str, connection: Connection) -> str | None:
        status, code, answer, credentials = self.status, self.code, self._answer, connection.credentials
        if code in _NO_BUCKET:
            return f"there is no such bucket or container at {_place(connection)}. Create it, or correct the URL."
        if code in _EXPIRED or "not valid in the specified time frame" in self._text:
            return f"{credentials} have expired{answer}. Renew them. A running job cannot see a changed variable."
        if code == "RequestTimeTooSkewed":
            return f"this machine's clock differs too much from the store's{answer}. Set the clock."
        if code in _WRONG_KEY or status == 401:
            return f"{_place(connection)} does not accept {credentials}{answer}. Check them, and the endpoint."
        if code == "AuthorizationFailure":
            return f"access is denied{answer}. Check {credentials}, and that the account's firewall admits this node."
        if code == "AccessDenied" or status == 403:
            return f"access is denied{answer}. To {verb}, {credentials} need {connection.permissions[verb]}."
        if verb == "write" and (status == 501 or self._kind == "NotImplementedError"):
            return NO_CONDITIONAL_WRITES
        if status in (429, 503) or code == "SlowDown":
            return f"{_place(connection)} is overloaded or down{answer}, also after retries. Try again later."
        if status == 409:
            return f"another request was changing it at the same time{answer}. Try again."
        if status and status >= 500:
            return f"{_place(connection)} has failed{answer}. Try again later."
        if status or code:
            return f"{_place(connection)} has refused the request{answer}. Check the URL, the endpoint and the bucket."
        return None

    def _of_network(self, connection: Connection) -> str | None:
        place = _place(connection)
        if self._has("dns error", "failed to lookup address"):
            return f"the host name of {place} is not known to DNS. Check its spelling, and this node's network."
        if self._has("ConnectionRefused"):
            return f"{place} refuses the connection. Check the address and the port, and that the store is running."
        if self._has("InvalidCertificate", "invalid peer certificate"):
            return (
                f"the TLS certificate of {place} is not trusted, has expired or is for another name. If a private "
                "authority has issued it, name that one's file in AWS_CA_BUNDLE or SSL_CERT_FILE."
            )
        if self._has("InvalidMessage", "AlertReceived", "handshake"):
            return f"no TLS connection to {place} could be made. If it speaks plain HTTP, begin it with http://."
        if self._has("TimedOut", "kind: Timeout"):
            return f"{place} did not answer in time. Check the store, and any firewall or proxy on the way."
        if self._has("BadScheme"):
            return "the store's address is plain HTTP. To allow that, give it in the variable for the endpoint."
        if self._has("HTTP error"):
            return f"the connection to {place} failed or broke off. Check the store and the network."
        return None

    @property
    def _answer(self) -> str:
        words = " ".join(str(word) for word in (self.status, self.code) if word)
        return f" ({words})" if words else ""

    def _find(self, pattern: str) -> str | None:
        match = re.search(pattern, self._text)
        return match[1] if match else None

    def _has(self, *phrases: str) -> bool:
        return any(phrase in self._text for phrase in phrases)


def _place(connection: Connection) -> str:
    return connection.endpoint or "the store"
