"""The options of storage "s3"."""

import re
from pathlib import Path

import attrs

from xferkit import ConfigError, Seconds, option

DEFAULT_PREFIX = "xferkit/"

_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{1,254}")
_ENDPOINT = re.compile(r"https?://[\w.:\[\]-]+(/[\w./-]*)?", re.ASCII | re.IGNORECASE)
_KEY = re.compile(r"[!-~]+")


@attrs.frozen(kw_only=True)
class Options:
    bucket: str = option(
        help="The bucket, which must exist. A name that ends in --x-s3 selects S3 Express."
    )
    prefix: str = option(DEFAULT_PREFIX, help="The folder in it that holds the records.")
    endpoint: str | None = option(
        None, help="The server's URL. AWS_ENDPOINT_URL, or else AWS itself, if unset."
    )
    region: str | None = option(
        None, help="The bucket's region. The environment's or profile's, or us-east-1, if unset."
    )
    access_key_id: str | None = option(
        None, help="With secret_access_key, in place of AWS's standard sources of credentials."
    )
    secret_access_key: str | None = option(None, help="The key's secret.", secret=True)
    virtual_hosted: bool | None = option(
        None, help="Put the bucket into the host's name, not the path. If unset, only for Express."
    )
    ca_file: Path | None = option(
        None, help="Further certificates to trust, in PEM. AWS_CA_BUNDLE if unset."
    )
    connections: int = option(
        256, help="How many lookups and how many reads run at once. Writes get a quarter."
    )
    timeout: Seconds = option(10.0, help="How long one request may take.")

    def __attrs_post_init__(self) -> None:
        if not _BUCKET.fullmatch(self.bucket):
            raise ConfigError(
                'bucket must be a bare name, with no "s3://" and no slash. Put a folder in prefix.'
            )
        # The URL is not shown, since people put passwords into URLs.
        if self.endpoint is not None and not _ENDPOINT.fullmatch(self.endpoint):
            raise ConfigError(
                'endpoint must be a URL like "https://s3.example.com:9000", with no credentials. '
                'Start it with "http://" for a server without TLS.'
            )
        if self.region and not re.fullmatch(r"[\w-]+", self.region, re.ASCII):
            raise ConfigError(f'region must be a name like "us-east-1", not {self.region!r:.80}.')
        keys = (self.access_key_id, self.secret_access_key)
        if keys != (None, None) and not all(_KEY.fullmatch(key or "") for key in keys):
            raise ConfigError(
                "access_key_id and secret_access_key go together, and have no blank space. Set "
                "both, or neither."
            )
        if not 1 <= self.connections <= 4096:
            raise ConfigError(f"connections must be from 1 to 4096, not {self.connections}.")
