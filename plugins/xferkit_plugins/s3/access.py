"""Works out where the bucket is, and as whom to reach it, from the options and AWS's settings."""

import ipaddress
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import attrs

from xferkit import ConfigError, Unavailable
from xferkit_plugins.s3.options import Options

# How the name of a directory bucket, or of its access point, gives its zone.
_EXPRESS_ZONE = re.compile(r".+--([a-z0-9-]+?)--xa?-s3")


@attrs.frozen
class Keys:
    """Credentials that never change. It stands where botocore's own may."""

    access_key: str
    secret_key: str = attrs.field(repr=False)
    token: str | None = attrs.field(default=None, repr=False)

    def get_frozen_credentials(self) -> "Keys":
        return self


class Access:
    """Making one sends no request to S3."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.credentials, profile = _credentials(options)
        self.region = (
            options.region or os.environ.get("AWS_REGION") or profile["region"] or "us-east-1"
        )
        bundle = options.ca_file or profile["ca_bundle"]
        self.ca_file = Path(bundle).expanduser() if bundle else None
        zone = _EXPRESS_ZONE.fullmatch(options.bucket)
        self.is_express = bool(zone)
        # The server, with no bucket in its name. None leaves it to obstore, which takes AWS.
        self.endpoint = _configured_endpoint(options)
        if zone and not self.endpoint:
            self.endpoint = f"https://s3express-{zone[1]}.{self.region}.amazonaws.com"
        self.virtual_hosted = self._choose_addressing()
        if self.endpoint and self.virtual_hosted:
            self.endpoint = self.endpoint.replace(f"://{options.bucket}.", "://", 1)

    @property
    def url(self) -> str | None:
        """The endpoint as obstore takes it, which adds the bucket only to a path."""
        if self.endpoint and self.virtual_hosted:
            return self.endpoint.replace("://", f"://{self.options.bucket}.", 1)
        return self.endpoint

    def _choose_addressing(self) -> bool:
        wanted = self.options.virtual_hosted
        has_name = not self.endpoint or not _is_address(urlsplit(self.endpoint).hostname or "")
        if wanted and not has_name:
            raise ConfigError(
                "virtual_hosted puts the bucket before the server's name, but endpoint has an IP "
                "address. Give its name, or remove virtual_hosted."
            )
        if self.is_express:
            if wanted is False:
                raise ConfigError("S3 Express takes no path-style request. Remove virtual_hosted.")
            return has_name
        if wanted is None:
            variable = os.environ.get("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", "")
            return has_name and variable.lower() in ("1", "true", "on", "yes", "y")
        return wanted


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _configured_endpoint(options: Options) -> str | None:
    variables = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    endpoint = options.endpoint or next(filter(None, map(os.environ.get, variables)), None)
    # This checks a URL from the environment as it would one in the config.
    return endpoint and str(attrs.evolve(options, endpoint=endpoint).endpoint).rstrip("/")


def _credentials(options: Options) -> tuple[Any, dict[str, str | None]]:
    """The credentials, and the settings that come with them: their profile's, if they have one."""
    variables = {"region": "AWS_DEFAULT_REGION", "ca_bundle": "AWS_CA_BUNDLE"}
    if options.access_key_id and options.secret_access_key:
        keys = Keys(options.access_key_id, options.secret_access_key)
        return keys, {name: os.environ.get(variable) for name, variable in variables.items()}
    # obstore has sources of its own, but reads neither profiles nor single sign-on.
    import botocore.session

    try:
        session = botocore.session.Session()
        found = session.get_credentials()
        settings = {name: session.get_config_variable(name) for name in variables}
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
    return found, settings
