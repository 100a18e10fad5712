"""`xferkit proxy`"""

import argparse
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


def run(args: argparse.Namespace) -> int:
    if not (args.timeout >= 0 and 0 < args.check_interval <= 3600):
        raise InputError("--timeout must be 0 or more, and --check-interval from above 0 to 3600.")
    if not importlib.util.find_spec("aiohttp"):
        raise Unavailable("the proxy needs aiohttp", "Run `pip install aiohttp`.")
    from xferkit.tools.proxy.server import Proxy

    Proxy(args.prefill, args.decode, args.timeout, args.check_interval).serve(args.host, args.port)
    return 0


def _url(text: str) -> str:
    url = text if "://" in text else f"http://{text}"
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a URL like http://127.0.0.1:8100")
    return url.rstrip("/").removesuffix("/v1")
