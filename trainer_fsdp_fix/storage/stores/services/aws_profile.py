"""`Profile`: the user's files in `~/.aws`, as boto3 reads them, and the credentials that boto3 gets through them."""

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, TypeVar

from trainer_fsdp_fix.errors import RemoteError
from trainer_fsdp_fix.storage.stores.services.connection import Setting

# obstore asks again five minutes before this is over, so every minute. boto3 promises only that what it hands out
# lasts for ten more minutes, and obstore's default of 30 would go on using credentials that have expired.
_LIFETIME = timedelta(minutes=6)
# boto3 reads the keys in these only once, although tools for logging in write new ones there.
_FILES = ("shared-credentials-file", "config-file")
_ROLES = ("iam-role", "container-role", "assume-role-with-web-identity")

T = TypeVar("T")


def current_profile() -> "Profile | None":
    """Return the profile that `AWS_PROFILE` names, or the default one, which may be empty. Without boto3, `None`."""
    try:
        import boto3  # noqa: F401
    except ImportError:
        return None
    return Profile()


class Profile:
    """The settings and credentials of the current AWS profile.

    The constructor and the methods may raise `RemoteError`. Its message quotes no file and no program's output, since
    those may hold secrets.
    """

    def __init__(self) -> None:
        import botocore.session

        self._session = botocore.session.Session()
        self._name: str = self._session.profile or "default"
        self._settings: Mapping[str, Any] = self._ask_boto3(self._session.get_scoped_config)

    def setting(self, name: str) -> Setting | None:
        """Return one of its settings, such as `region`."""
        return self._setting_in(self._settings, name)

    @property
    def endpoint(self) -> Setting | None:
        """The endpoint for S3 in its section of services, or else the one for all services."""
        services = self._session.full_config.get("services", {}).get(self._settings.get("services"), {})
        return self._setting_in(services.get("s3"), "endpoint_url") or self.setting("endpoint_url")

    @property
    def ignores_endpoints(self) -> bool:
        given = self.setting("ignore_configured_endpoint_urls")
        return given is not None and given.value.lower() == "true"

    @property
    def has_bucket_in_host(self) -> bool:
        """Whether requests are to go to `bucket.host` instead of `host/bucket`, as some stores demand."""
        given = self._setting_in(self._settings.get("s3"), "addressing_style")
        return given is not None and given.value == "virtual"

    def has_credentials(self) -> bool:
        """Return whether boto3 finds any, in the profile or in the role of the container or the machine."""
        if self.setting("role_arn") and self.setting("mfa_serial"):
            raise RemoteError(
                f"the AWS profile {self._name} asks for an MFA code, which no rank can type. Use another profile."
            )
        return self._ask_boto3(self._session.get_credentials) is not None

    def describe_credentials(self) -> str:
        """Return where the credentials that it has come from."""
        if self._session.get_credentials().method in _ROLES:
            return "the credentials of this machine's role"
        return f"the credentials of the AWS profile {self._name}"

    def credentials(self) -> Any:
        """Return the current credentials in obstore's form. obstore calls this from any thread."""
        import botocore.session
        from obstore.auth.boto3 import Boto3CredentialProvider

        session = self._session
        if session.get_credentials().method in _FILES:
            session = botocore.session.Session(profile=self._name)
        return self._ask_boto3(lambda: Boto3CredentialProvider(session, ttl=_LIFETIME)())

    def _setting_in(self, section: object, name: str) -> Setting | None:
        value = section.get(name) if isinstance(section, Mapping) else None
        return Setting(f"{name} of the AWS profile {self._name}", value) if value and isinstance(value, str) else None

    def _ask_boto3(self, question: Callable[[], T]) -> T:
        try:
            return question()
        except Exception as error:
            problem = self._explain(error)
        raise RemoteError(problem)  # Outside the handler, so that boto3's error is not its `__context__`.

    def _explain(self, error: Exception) -> str:
        kind, name = type(error).__name__, self._name
        if kind == "ProfileNotFound":
            return f"there is no AWS profile {name}. Correct AWS_PROFILE, or copy ~/.aws to this node."
        if kind == "ConfigParseError":
            return f"{vars(error)['kwargs']['path']} cannot be parsed. Correct that file."
        if kind == "PartialCredentialsError":
            return f"the AWS profile {name} lacks {vars(error)['kwargs']['cred_var']}. Add it."
        if "SSO" in kind or kind == "TokenRetrievalError":
            return f"the AWS profile {name} is not logged in, or no longer. Run: aws sso login --profile {name}"
        source = "credential_process of the AWS profile" if self.setting("credential_process") else "AWS profile"
        return f"the {source} {name} gave no credentials ({kind}). To see why, run: aws sts get-caller-identity"
