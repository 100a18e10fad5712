"""Makes obstore's clients for a bucket.

obstore retries a 5xx, a 429 and a broken connection with growing, jittered pauses, as S3 asks. It
resumes a reply that breaks off, if the object's ETag is still the same.
"""

from __future__ import annotations

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

from obstore.exceptions import BaseError
from obstore.store import S3Store

from xferkit import ConfigError
from xferkit_plugins.s3.access import Access

if TYPE_CHECKING:
    from obstore.store import ClientConfig, RetryConfig, S3Credential

# The pauses add up to under a second, so that a server which is down is soon left alone.
RETRIES, FIRST_PAUSE, LONGEST_PAUSE = 4, 0.05, 0.4
# As many objects as S3 lists in one reply. obstore follows the continuation tokens.
_PAGE = 1000
# botocore renews credentials 10 minutes or more before they expire, so this is safe to promise.
_CREDENTIALS_LAST = timedelta(minutes=9)


class Clients(NamedTuple):
    retrying: S3Store
    # It sends each request once, so that its caller knows of every one that went unanswered.
    once: S3Store

    @classmethod
    def of(cls, access: Access, credentials: Any, headers: dict[str, str]) -> Clients:
        return cls(*(_client(access, credentials, headers, retries) for retries in (RETRIES, 0)))


class Bucket:
    """A general-purpose bucket."""

    def __init__(self, access: Access) -> None:
        self._clients = Clients.of(access, access.credentials, {})

    def clients(self) -> Clients:
        """Ask anew for each request, since a session's clients expire."""
        return self._clients

    def pages(self, folder: str = "") -> Iterator[list[Any]]:
        """The `path`, `size` and `last_modified` of each object in this folder of the prefix."""
        yield from self._clients.retrying.list(folder or None, chunk_size=_PAGE)

    def note_refusal(self) -> None:
        """The server has refused this user. botocore renews these credentials by itself."""

    def close(self) -> None:
        """obstore closes its connections when its clients are freed."""


def _client(access: Access, credentials: Any, headers: dict[str, str], retries: int) -> S3Store:
    def present() -> S3Credential:
        now = credentials.get_frozen_credentials()
        return {
            "access_key_id": now.access_key,
            "secret_access_key": now.secret_key,
            "token": now.token,
            "expires_at": datetime.now(UTC) + _CREDENTIALS_LAST,
        }

    options, url = access.options, access.url
    timeout = timedelta(seconds=options.timeout)
    plain = bool(url and url.lower().startswith("http:"))
    settings: dict[str, Any] = {
        "region": access.region,
        "virtual_hosted_style_request": access.virtual_hosted,
        # obstore would ask AWS for its sessions, whatever the endpoint. See express.py.
        "s3_express": False,
        # TLS protects the body already, and signing it would hash every byte once more.
        "unsigned_payload": not plain,
        # Not every server has the request that deletes several objects.
        "disable_bulk_delete": True,
    }
    if url:
        settings |= {"endpoint": url, "aws_endpoint_url_s3": url}
    client: ClientConfig = {"allow_http": plain, "timeout": timeout, "default_headers": headers}
    first, longest = timedelta(seconds=FIRST_PAUSE), timedelta(seconds=LONGEST_PAUSE)
    retrying: RetryConfig = {
        "max_retries": retries,
        "retry_timeout": timeout,
        "backoff": {"init_backoff": first, "max_backoff": longest, "base": 2},
    }
    try:
        if access.ca_file:
            client["root_certificate"] = access.ca_file.read_bytes()
        return S3Store(
            options.bucket,
            prefix=options.prefix.strip("/") or None,
            client_options=client,
            retry_config=retrying,
            credential_provider=present,
            **settings,
        )
    except OSError as error:
        source = "ca_file" if options.ca_file else "AWS's CA bundle"
        raise ConfigError(f"cannot read {source} {access.ca_file}: {error.strerror}.") from None
    except (BaseError, ValueError) as error:
        raise ConfigError(
            f"{str(error).splitlines()[0].rstrip('.'):.200}. Check prefix, ca_file and the AWS_ "
            "variables."
        ) from None
