"""`xferkit proxy`"""

import argparse
import asyncio
import contextlib
import importlib.util
from urllib.parse import urlsplit

from xferkit.errors import InputError, Unavailable


def configure(parser: argparse.ArgumentParser) -> None:
    for role in ("prefill", "decode"):
        parser.add_argument(
            f"--{role}", nargs="+", action="extend", required=True, metavar="URL", type=_url,
            help=f"the {role} instances, as HOST:PORT or URL",
        )  # fmt: skip
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument("--port", type=int, default=8000, help="default: %(default)s")
    parser.add_argument(
        "--timeout", type=float, default=3600, help="seconds that an instance may stay silent"
    )
    parser.add_argument(
        "--check-interval",
        type=float,
        default=1.0,
        metavar="SECONDS",
        help="the pause between two checks of an instance's /health (default: 1)",
    )
    parser.add_argument(
        "--shutdown-delay",
        type=float,
        default=5.0,
        metavar="SECONDS",
        help="how long it still takes requests after SIGTERM, with /health at 503 (default: 5)",
    )
    parser.add_argument(
        "--shutdown-timeout",
        type=float,
        default=600.0,
        metavar="SECONDS",
        help="how long requests then have to end (default: 600)",
    )
    parser.add_argument(
        "--max-body-bytes",
        type=int,
        default=0,
        metavar="BYTES",
        help="refuse larger bodies (default: no limit, but 64 MiB once unpacked if compressed)",
    )


def run(args: argparse.Namespace) -> int:
    if not (args.timeout >= 0 and 0 < args.check_interval <= 3600):
        raise InputError("--timeout must be 0 or more, and --check-interval from above 0 to 3600.")
    for name in ("shutdown_delay", "shutdown_timeout", "max_body_bytes"):
        if not getattr(args, name) >= 0:
            raise InputError(f"--{name.replace('_', '-')} must be 0 or more.")
    if not importlib.util.find_spec("aiohttp"):
        raise Unavailable("the proxy needs aiohttp", "Run `pip install aiohttp`.")
    from xferkit.tools.proxy.process import serve
    from xferkit.tools.proxy.server import Proxy

    proxy = Proxy(args.prefill, args.decode, args.timeout, args.check_interval, args.max_body_bytes)
    asyncio.run(serve(proxy, args.host, args.port, args.shutdown_delay, args.shutdown_timeout))
    return 0


def _url(text: str) -> str:
    url = text if "://" in text else f"http://{text}"
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        has_more = "?" in url or "#" in url or "@" in parts.path or "\\" in url
        if (
            parts.scheme in ("http", "https")
            and parts.hostname
            and parts.port != 0
            and not has_more
        ):
            return url.rstrip("/").removesuffix("/v1")
    # The text is not repeated, since it may hold a password.
    raise argparse.ArgumentTypeError(
        "give URLs like http://127.0.0.1:8100, with no query, and with a password percent-encoded"
    )
