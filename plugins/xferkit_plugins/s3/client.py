"""Makes obstore's client from the options, and explains its errors.

obstore retries a 5xx, a 429 and a broken connection with growing, jittered pauses, as S3 asks. It
resumes a reply that breaks off, if the object's ETag is still the same.
"""

from __future__ import annotations

import os
import re
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

import attrs
from obstore.exceptions import BaseError
from obstore.store import S3Store

from xferkit import ConfigError, TransferError, Unavailable
from xferkit_plugins.s3.options import Options

if TYPE_CHECKING:
    from obstore.store import ClientConfig, RetryConfig, S3Credential

# What obstore raises for a request. A 404 is a FileNotFoundError.
ERRORS = (BaseError, FileNotFoundError)

# The pauses add up to under a second, so that a server which is down is soon left alone.
_RETRIES = 4
_FIRST_PAUSE, _LONGEST_PAUSE = timedelta(milliseconds=50), timedelta(milliseconds=400)
# botocore renews credentials 10 minutes or more before they expire, so this is safe to promise.
_CREDENTIALS_LAST = timedelta(minutes=9)

_CHECK_CREDENTIALS = "Check access_key_id and secret_access_key, or the AWS credentials in use."
_CHECK_REGION = "Set region to the bucket's."
_FIXES = {
    "NoSuchBucket": "Create the bucket, or correct bucket.",
    "InvalidAccessKeyId": _CHECK_CREDENTIALS,
    "SignatureDoesNotMatch": _CHECK_CREDENTIALS,
    "ExpiredToken": "Renew the AWS credentials.",
    "RequestTimeTooSkewed": "Set this host's clock.",
    "AuthorizationHeaderMalformed": _CHECK_REGION,
    "SlowDown": "Lower connections.",
    "403": "Check the credentials, and that they may list the bucket, and get, put and delete "
    "objects under the prefix.",
    "404": "Check bucket and endpoint.",
    "429": "Lower connections.",
}
_UNANSWERED = (
    ("certificate", "its certificate is not trusted", "Set ca_file, or correct endpoint."),
    ("redirect", "the bucket is in another region", _CHECK_REGION),
    ("dns error", "its name does not resolve", "Correct endpoint or region."),
    ("timed ?out", "it did not answer in time", "Check the server, or raise timeout."),
    ("refused", "it refuses the connection", "Start the server, or correct endpoint."),
    ("credential", "no credentials could be had", _CHECK_CREDENTIALS),
    ("", "it gave no whole answer", "Check the server, and the scheme and port of endpoint."),
)


@attrs.frozen
class Problem:
    """Why a request failed. It takes only the status and the code from the server's reply, which
    may quote the request with its session token."""

    reason: str
    fix: str
    # The HTTP status, or None if there was no reply.
    status: int | None = None
    code: str = ""

    @classmethod
    def of(cls, error: Exception) -> Problem:
        text = str(error)
        if found := re.search(r"status code: (\d{3})", text):
            code = (re.findall(r"<Code>(\w{1,64})</Code>", text) or [""])[0]
            fix = _FIXES.get(code) or _FIXES.get(found[1], "Check the server's own log.")
            return cls(f"it answers {found[1]} {code}".strip(), fix, int(found[1]), code)
        text = re.sub(r"https?://\S+", "", text)  # A bucket's name must not look like a cause.
        return next(cls(why, fix) for sign, why, fix in _UNANSWERED if re.search(sign, text, re.I))

    @property
    def is_absence(self) -> bool:
        return self.status == 404 and self.code != "NoSuchBucket"

    @property
    def concerns_one_record(self) -> bool:
        """Otherwise the server is down, still throttles after every retry, or refuses this user."""
        return self.status not in (None, 401, 403, 404, 429, 502, 503, 504)

    def as_error(self) -> Exception:
        kind = ConnectionError if self.status is None else TransferError
        return kind(f"{self.reason}. {self.fix}")


def endpoint_of(options: Options) -> str | None:
    variables = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    endpoint = options.endpoint or next(filter(None, map(os.environ.get, variables)), None)
    # This checks a URL from the environment as it would one in the config.
    return endpoint and str(attrs.evolve(options, endpoint=endpoint).endpoint).rstrip("/")


def connect(options: Options) -> S3Store:
    """A client. It has sent no request yet."""
    endpoint, timeout = endpoint_of(options), timedelta(seconds=options.timeout)
    plain = bool(endpoint and endpoint.lower().startswith("http:"))
    credentials, region = _credentials(options)
    settings: dict[str, Any] = {
        "region": options.region or os.environ.get("AWS_REGION") or region or "us-east-1",
        # TLS protects the body already, and signing it would hash every byte once more.
        "unsigned_payload": not plain,
        # Not every server has the request that deletes several objects.
        "disable_bulk_delete": True,
    }
    if endpoint:
        settings |= {"endpoint": endpoint, "aws_endpoint_url_s3": endpoint}
    client: ClientConfig = {"allow_http": plain, "timeout": timeout}
    retries: RetryConfig = {
        "max_retries": _RETRIES,
        "retry_timeout": timeout,
        "backoff": {"init_backoff": _FIRST_PAUSE, "max_backoff": _LONGEST_PAUSE, "base": 2},
    }
    try:
        if options.ca_file:
            client["root_certificate"] = options.ca_file.read_bytes()
        return S3Store(
            options.bucket,
            prefix=options.prefix.strip("/") or None,
            client_options=client,
            retry_config=retries,
            credential_provider=credentials,
            **settings,
        )
    except OSError as error:
        raise ConfigError(f"cannot read ca_file {options.ca_file}: {error.strerror}.") from None
    except (BaseError, ValueError) as error:
        raise ConfigError(
            f"{str(error).splitlines()[0]:.200}. Check prefix, ca_file and the AWS_ variables."
        ) from None


def _credentials(options: Options) -> tuple[Any, str | None]:
    """A function that gives the present credentials, and the region of their profile if any."""
    if options.access_key_id and options.secret_access_key:
        keys = {
            "access_key_id": options.access_key_id,
            "secret_access_key": options.secret_access_key,
        }
        return lambda: {**keys, "expires_at": None}, os.environ.get("AWS_DEFAULT_REGION")
    # obstore has sources of its own, but reads neither profiles nor single sign-on.
    import botocore.session

    try:
        session = botocore.session.Session()
        found, region = session.get_credentials(), session.get_config_variable("region")
        if found:
            found.get_frozen_credentials()  # A role is assumed only now, and that may fail.
    except Exception as error:
        raise Unavailable(
            f"cannot get AWS credentials ({type(error).__name__})",
            "Run `aws sts get-caller-identity` in the same environment to see why.",
        ) from None
    if not found:
        raise Unavailable(
            "it finds no AWS credentials",
            "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, give this host or pod a role, or set "
            "access_key_id and secret_access_key.",
        )

    def present() -> S3Credential:
        now = found.get_frozen_credentials()
        return {
            "access_key_id": now.access_key,
            "secret_access_key": now.secret_key,
            "token": now.token,
            "expires_at": datetime.now(UTC) + _CREDENTIALS_LAST,
        }

    return present, region
