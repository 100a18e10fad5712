import contextlib
import itertools
import threading
import types

from tests.conformance.broken import breaks
from xferkit import MAX_MESSAGE_BYTES
from xferkit.tools.scaffold.templates.link import Link
from xferkit.tools.scaffold.templates.notify import TcpNotify


class Meddling(TcpNotify):
    """Sends `self.alter(message)`, a list, in place of each message."""

    def connect(self, host, port):
        channel = super().connect(host, port)

        def send(message):
            for one in self.alter(message):
                channel.send(one)

        return types.SimpleNamespace(send=send, close=channel.close)


@breaks("notify.delivery", "only 99 of 100", slow=True)
class LosesANotice(Meddling):
    count = itertools.count(1)

    def alter(self, message):
        return [message] if next(self.count) % 777 else []


@breaks("notify.exact-bytes", "number 11 of")
class StripsNewlines(Meddling):
    def alter(self, message):
        return [message.removesuffix(b"text\n")]


@breaks("notify.oversize", "bytes were delivered")
class TruncatesLargeMessages(Meddling):
    def alter(self, message):
        return [message[:MAX_MESSAGE_BYTES]]


@breaks("notify.never-blocks", r"send\(\) did not return", slow=True)
class BlocksOnAFullQueue(TcpNotify):
    def connect(self, host, port):
        channel = super().connect(host, port)

        def send(message):
            while channel.queue.qsize() > 4:
                threading.Event().wait(0.01)
            channel.send(message)
            threading.Event().wait(0.01)

        return types.SimpleNamespace(send=send, close=channel.close)


@breaks("notify.port-taken", "succeeded on the port of another")
class HidesATakenPort(TcpNotify):
    def listen(self, host, port, on_notice):
        with contextlib.suppress(OSError):
            return super().listen(host, port, on_notice)
        return port


@breaks("notify.close", "arrived of 3|a callback ran after close")
class NeverCloses(TcpNotify):
    def close(self):
        pass


@breaks("reservation.replies", r"of \d+ replies", slow=True)
class RepliesToTheLastCaller(Link):
    def listen(self, host, port, on_request):
        def remember(message, reply):
            self.last = reply
            on_request(message, lambda answer: self.last(answer))

        return super().listen(host, port, remember)


@breaks("reservation.restart", "a restarted listener gets no message", slow=True)
class NeverReconnects(Link):
    async def _talk(self, reader, writer, channel, deliver):
        await super()._talk(reader, writer, channel, deliver)
        channel.close()
