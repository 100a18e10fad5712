"""The proxy as a process: how it listens, what it logs of errors, and how it stops."""

import asyncio
import contextlib
import logging
import signal
import time
import traceback
from typing import Any

from aiohttp import web

from xferkit.errors import ConfigError
from xferkit.runtime.descriptors import raise_limit
from xferkit.tools.proxy import open_files
from xferkit.tools.proxy.server import Proxy, error_log

log = logging.getLogger("xferkit.proxy")

_BACKLOG = 2048  # As vLLM's.
# A client whose answer has just ended may send its next request on the same connection.
_QUIET_SECONDS = 0.5


async def serve(proxy: Proxy, host: str, port: int, delay: float, timeout: float) -> None:
    """After SIGTERM it takes requests for `delay` seconds more, because a load balancer learns of
    a stop only later. Then they have `timeout` seconds to end. SIGINT cuts either wait short."""
    raise_limit()
    error_log.addFilter(_leave_out_text)
    loop, terminated, interrupted = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
    loop.set_exception_handler(_log_loop_error)
    # Cancelling a handler closes its requests, which aborts them in vLLM.
    runner = web.AppRunner(proxy.app(), handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        site = web.TCPSite(runner, host, port, backlog=_BACKLOG)
        try:
            await site.start()
        except (OSError, OverflowError) as error:
            raise ConfigError(
                f"cannot listen on {host}:{port} ({error}). Change --host or --port."
            ) from None

        def interrupt() -> None:
            terminated.set()
            interrupted.set()

        loop.add_signal_handler(signal.SIGTERM, terminated.set)
        loop.add_signal_handler(signal.SIGINT, interrupt)
        print(f"serving on {site.name}", flush=True)
        await terminated.wait()
        proxy.is_stopping = True
        log.warning("stopping: /health answers 503, and requests are served to their end")
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(interrupted.wait(), delay)
        interrupted.clear()
        await site.stop()
        await _drain(proxy, runner, time.monotonic() + timeout, interrupted)
        if proxy.handlers:
            log.warning("cutting off %d requests that have not ended", len(proxy.handlers))
    finally:
        await runner.cleanup()


async def _drain(
    proxy: Proxy, runner: web.AppRunner, deadline: float, interrupted: asyncio.Event
) -> None:
    """aiohttp's own shutdown stops reading, so a request whose body is on its way would hang."""
    assert runner.server
    busy_at = now = time.monotonic()
    while now < min(deadline, busy_at + _QUIET_SECONDS) and not interrupted.is_set():
        await asyncio.sleep(0.05)
        now, transports = time.monotonic(), (one.transport for one in runner.server.connections)
        if proxy.handlers or any(one and one.get_write_buffer_size() for one in transports):
            busy_at = now


def _log_loop_error(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    # A listener that is out of files reports it thousands of times a second.
    if not open_files.have_run_out(error := context.get("exception")):
        error_log.error("%s", context["message"], exc_info=error)


def _leave_out_text(record: logging.LogRecord) -> bool:
    """An error's own text may quote a request's URL or headers, with the client's key."""
    if record.exc_info and (error := record.exc_info[1]):
        frames = "".join(traceback.format_tb(error.__traceback__))
        record.exc_info, record.exc_text = None, frames + type(error).__name__
    return True
