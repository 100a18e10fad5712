"""A directory bucket of S3 Express One Zone, whose requests are signed with a session's keys.

obstore can make sessions, but always at AWS's public address, even if `endpoint` names a private
one. So botocore makes them, and obstore gets the token as a header. obstore leaves such a header
out of a listing's signature, so botocore lists too.
"""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

import botocore.config
import botocore.exceptions
import botocore.session

from xferkit_plugins.s3.access import Access, Keys
from xferkit_plugins.s3.client import Bucket, Clients
from xferkit_plugins.s3.problems import RequestFailed

# A session lasts for five minutes.
RENEW_AFTER = 240.0


class DirectoryBucket(Bucket):
    def __init__(self, access: Access) -> None:
        super().__init__(access)  # This checks the options. The first request replaces its clients.
        self._access, options = access, access.options
        self._renewing = threading.Lock()  # Guards the session: the clients and the two below.
        self._renew_at = 0.0
        # Why the last attempt at a session failed, and when.
        self._failure = "", 0.0
        self._sdk = botocore.session.Session().create_client(
            "s3",
            access.region,
            endpoint_url=access.endpoint,
            verify=str(access.ca_file) if access.ca_file else None,
            aws_access_key_id=options.access_key_id,
            aws_secret_access_key=options.secret_access_key,
            config=botocore.config.Config(
                connect_timeout=options.timeout,
                read_timeout=options.timeout,
                retries={"mode": "standard", "total_max_attempts": 2},
            ),
        )

    def clients(self) -> Clients:
        asked_at = time.monotonic()
        with self._renewing:
            text, failed_at = self._failure
            if failed_at > asked_at:  # Those who waited for an attempt share its outcome.
                raise RequestFailed(text)
            if time.monotonic() >= self._renew_at:
                try:
                    self._renew()
                except RequestFailed as error:
                    self._failure = str(error), time.monotonic()
                    raise
            return self._clients

    def pages(self, folder: str = "") -> Iterator[list[Any]]:
        """A directory bucket lists only by a prefix that ends in a slash."""
        options = self._access.options
        root = f"{options.prefix.strip('/')}/".lstrip("/")
        prefix = f"{root}{folder}/" if folder else root
        with _as_obstore_would():
            paginator = self._sdk.get_paginator("list_objects_v2")
            for page in paginator.paginate(Bucket=options.bucket, Prefix=prefix):
                yield [
                    {
                        "path": one["Key"].removeprefix(root),
                        "size": one["Size"],
                        "last_modified": one["LastModified"],
                    }
                    for one in page.get("Contents", ())
                ]

    def note_refusal(self) -> None:
        """The session may have ended early, so the next request makes a new one."""
        self._renew_at = 0.0

    def close(self) -> None:
        self._sdk.close()

    def _renew(self) -> None:
        began = time.monotonic()
        with _as_obstore_would():
            given = self._sdk.create_session(Bucket=self._access.options.bucket)["Credentials"]
            keys = Keys(given["AccessKeyId"], given["SecretAccessKey"])
            header = {"x-amz-s3session-token": given["SessionToken"]}
        self._clients = Clients.of(self._access, keys, header)
        self._renew_at = began + RENEW_AFTER


@contextlib.contextmanager
def _as_obstore_would() -> Iterator[None]:
    try:
        yield
    except botocore.exceptions.ClientError as error:
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        code = error.response.get("Error", {}).get("Code", "")
        raise RequestFailed(f"status code: {status} <Code>{code}</Code>") from None
    except (botocore.exceptions.BotoCoreError, KeyError) as error:
        raise RequestFailed(f"{error} {error.__context__}") from None
