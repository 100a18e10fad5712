"""Messages over TCP, each after its length, with one event loop on a thread of its own."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any

from xferkit import MAX_MESSAGE_BYTES

Deliver = Callable[[bytes], None]

_MAX_QUEUED = 4096


class QueuedChannel:
    """An `xferkit.Channel`. Its methods come from any thread, and never wait."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.queue: asyncio.Queue[bytes] = asyncio.Queue()
        self.task: Future[None] | None = None

    def send(self, message: bytes) -> None:
        if len(message) <= MAX_MESSAGE_BYTES and self.queue.qsize() < _MAX_QUEUED:
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                self.loop.call_soon_threadsafe(self.queue.put_nowait, message)

    def close(self) -> None:
        if self.task:
            self.task.cancel()


class Link:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._channels: set[QueuedChannel] = (
            set()
        )  # Those with a connection. Used on the loop alone.
        self._server: socket.socket | None = None
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def listen(self, host: str, port: int, on_request: Callable[[bytes, Deliver], None]) -> int:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._server = socket.create_server((host, port), family=family)
        self._start(self._serve(self._server, on_request))
        return self._server.getsockname()[1]

    def connect(self, host: str, port: int, on_reply: Deliver) -> QueuedChannel:
        channel = QueuedChannel(self._loop)
        channel.task = self._start(self._dial(host, port, channel, on_reply))
        return channel

    def close(self) -> None:
        if not self._loop.is_closed():
            self._start(self._finish()).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
        if self._server:
            self._server.close()

    def _start(self, work: Coroutine[Any, Any, None]) -> Future[None]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _serve(
        self, server: socket.socket, on_request: Callable[[bytes, Deliver], None]
    ) -> None:
        async def answer(stream: socket.socket) -> None:
            back = QueuedChannel(self._loop)
            streams = await asyncio.open_connection(sock=stream)
            await self._talk(*streams, back, lambda message: on_request(message, back.send))

        server.setblocking(False)
        async with asyncio.TaskGroup() as callers:
            while True:
                try:
                    callers.create_task(answer((await self._loop.sock_accept(server))[0]))
                except OSError:  # Perhaps out of descriptors.
                    await asyncio.sleep(0.05)

    async def _dial(self, host: str, port: int, channel: QueuedChannel, on_reply: Deliver) -> None:
        while True:
            with contextlib.suppress(OSError):
                await self._talk(*await asyncio.open_connection(host, port), channel, on_reply)
            await asyncio.sleep(0.05)

    async def _talk(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        channel: QueuedChannel,
        deliver: Deliver,
    ) -> None:
        """Carries messages both ways, until the connection breaks."""
        sending = asyncio.create_task(_send_all(channel, writer))
        self._channels.add(channel)
        try:
            with contextlib.suppress(OSError, EOFError):
                while (
                    0 < (size := int.from_bytes(await reader.readexactly(4))) <= MAX_MESSAGE_BYTES
                ):
                    deliver(await reader.readexactly(size))
        finally:
            self._channels.discard(channel)
            sending.cancel()
            writer.transport.abort()

    async def _finish(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.3):
                for channel in list(self._channels):
                    await channel.queue.join()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _send_all(channel: QueuedChannel, writer: asyncio.StreamWriter) -> None:
    writer.transport.set_write_buffer_limits(0)  # So that a drained message has really left.
    with contextlib.suppress(OSError):
        while True:
            message = await channel.queue.get()
            try:
                writer.write(len(message).to_bytes(4) + message)
                await writer.drain()
            finally:
                channel.queue.task_done()
