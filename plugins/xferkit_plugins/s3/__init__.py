"""Keeps each record as an object in S3, or in a server that speaks its protocol."""

import contextlib
import importlib.util
from collections.abc import Iterator, Mapping
from typing import Any

import xferkit
from xferkit_plugins.s3.options import DEFAULT_PREFIX, Options

CONTRACT = 2
TRAITS = xferkit.Traits(
    capabilities=(xferkit.Expiring, xferkit.Listing, xferkit.Reporting), helper=True
)


def check() -> None:
    for library in ("obstore", "botocore"):
        if not importlib.util.find_spec(library):
            raise xferkit.Unavailable(
                f"it needs {library}",
                'Install xferkit with its extra "s3", or run `pip install obstore botocore`.',
            )


@contextlib.contextmanager
def scratch(options: Mapping[str, Any], label: str) -> Iterator[dict[str, str]]:
    """A folder inside the configured prefix, so that the same access policy applies.

    It is emptied afterwards, since the upload of a killed process may land after its deletion.
    """
    changes = {"prefix": f"{str(options.get('prefix', DEFAULT_PREFIX)).rstrip('/')}/{label}"}
    try:
        yield changes
    finally:
        with contextlib.suppress(xferkit.XferkitError, ConnectionError):
            storage = xferkit.open_plugin("storage", "s3", {**options, **changes})
            with contextlib.closing(storage):
                for page in storage.pages():
                    storage.delete([name for name, _, _ in page])


@xferkit.hookimpl
def xferkit_storage(options: Options) -> xferkit.Storage:
    # Only the process that opens the tier, which is usually a helper, imports the client.
    from xferkit_plugins.s3.storage import S3Storage

    return S3Storage(options)
