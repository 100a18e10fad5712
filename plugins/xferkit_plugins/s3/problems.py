"""Says why a request failed, and how far the failure reaches."""

from __future__ import annotations

import re

import attrs
from obstore.exceptions import BaseError

from xferkit import TransferError


class RequestFailed(Exception):
    """A request that botocore made has failed. Its text has the form of obstore's errors."""


# What a request raises. For a 404, obstore raises FileNotFoundError.
ERRORS = (BaseError, FileNotFoundError, RequestFailed)

_CHECK_CREDENTIALS = "Check access_key_id and secret_access_key, or the AWS credentials in use."
_CHECK_REGION = "Set region to the bucket's."
_FIXES = {
    "NoSuchBucket": "Create the bucket, or correct bucket.",
    "InvalidAccessKeyId": _CHECK_CREDENTIALS,
    "SignatureDoesNotMatch": _CHECK_CREDENTIALS,
    "ExpiredToken": "Renew the AWS credentials.",
    "InvalidObjectState": "The object is archived. Let no lifecycle rule archive the prefix.",
    "KMS": "Check that the object's KMS key is enabled, and that these credentials may use it.",
    "RequestTimeTooSkewed": "Set this host's clock.",
    "AuthorizationHeaderMalformed": _CHECK_REGION,
    "SlowDown": "Lower connections.",
    "301": _CHECK_REGION,
    "403": "Check the credentials, and that they may list the bucket, and get, put and delete "
    "objects under the prefix.",
    "404": "Check bucket and endpoint.",
    "429": "Lower connections.",
}
_LATE, _BROKEN = "it did not answer in time", "it gave no whole answer"
_UNANSWERED = (
    (
        "too many open files",
        "this process has run out of file descriptors",
        "Raise its limit with `ulimit -n`, or lower connections.",
    ),
    ("certificate", "its certificate is not trusted", "Set ca_file, or correct endpoint."),
    ("redirect", "the bucket is in another region", _CHECK_REGION),
    ("dns error|to resolve", "its name does not resolve", "Correct endpoint or virtual_hosted."),
    ("timed ?out|read timeout", _LATE, "Check the server, or raise timeout."),
    ("refused", "it refuses the connection", "Start the server, or correct endpoint."),
    ("credential", "no credentials could be had", _CHECK_CREDENTIALS),
    ("", _BROKEN, "Check the server, and the scheme and port of endpoint."),
)
# The server is throttling, or a gateway cannot reach it.
_OVERLOADED = (429, 502, 503, 504)


@attrs.frozen
class Problem:
    """It takes only the status and the code from the server's reply, which may quote the request
    with its session token."""

    reason: str
    fix: str
    # The HTTP status, or None if there was no reply.
    status: int | None = None
    code: str = ""

    @classmethod
    def of(cls, error: Exception) -> Problem:
        text = str(error)
        if found := re.search(r"status code: (\d{3})", text):
            code = (re.findall(r"<Code>([\w.]{1,64})</Code>", text) or [""])[0]
            fix = _FIXES.get(code.partition(".")[0]) or _FIXES.get(found[1])
            reason = f"it answers {found[1]} {code}".strip()
            return cls(reason, fix or "Check the server's own log.", int(found[1]), code)
        text = re.sub(r"https?://\S+", "", text)  # A bucket's name must not look like a cause.
        return next(cls(why, fix) for sign, why, fix in _UNANSWERED if re.search(sign, text, re.I))

    @property
    def may_concern_one_object(self) -> bool:
        """Otherwise the server cannot be reached, or is still overloaded after every retry."""
        return self.reason == _BROKEN if self.status is None else self.status not in _OVERLOADED

    @property
    def is_passing(self) -> bool:
        """Whether S3 asks for such a request to be sent again."""
        if self.status is None:
            return self.reason != _LATE
        return self.status >= 500 or self.status in (408, 429)

    @property
    def may_still_land(self) -> bool:
        """A gateway may give up on a request that the server behind it still carries out."""
        return self.status is None or (self.status >= 500 and self.code != "SlowDown")

    def as_error(self) -> Exception:
        kind = ConnectionError if self.status is None else TransferError
        return kind(f"{self.reason}. {self.fix}")
