import contextlib
import socket
import threading
import time

from tests.conformance.broken import breaks
from xferkit import Extent, Multiplexing, Revoking, TransferError
from xferkit.tools.scaffold.templates.write import MappedTransport
from xferkit_plugins import tcp


class Tcp(tcp.TcpTransport):
    def __init__(self):
        super().__init__(tcp.Options())


@breaks("write.visible", "in a frozen target", offers=(Revoking,))
class SucceedsBeforeVisible(Tcp):
    """Waits a moment for the answer, and then assumes the best."""

    def write(self, extents):
        thread = threading.Thread(target=super().write, args=[extents], daemon=True)
        thread.start()
        thread.join(0.01 if extents[0].source.nbytes == 1000 else None)
        return [None] * len(extents)


@breaks("write.exact-bytes", r"1 of \d+ bytes differ.*untouched")
class DropsTheLastByte(MappedTransport):
    def write_one(self, extent):
        shorter = extent.source.cut(0, extent.source.nbytes - 1)
        return super().write_one(Extent(shorter, extent.offset))


@breaks("write.batch-failure", "for extent 0, which is sound")
class AnswersInCompletionOrder(MappedTransport):
    def write(self, extents):
        return sorted(super().write(extents), key=lambda error: error is None)


@breaks("write.bounds", "offset -1")
class WrapsNegativeOffsets(MappedTransport):
    def write_one(self, extent):
        return super().write_one(Extent(extent.source, abs(extent.offset)))


@breaks("write.settled", "wiped after write")
class Retransmits(MappedTransport):
    def write(self, extents):
        def again():
            while True:
                MappedTransport.write(self, extents)
                time.sleep(0.01)

        threading.Thread(target=again, daemon=True).start()
        return super().write(extents)


@breaks("write.revoke", "revoked, the region outside", offers=(Revoking,))
class LandsAfterRevoke(Tcp):
    def revoke(self, tokens):
        pass


@breaks("write.revoke-mid-write", "wiped after revoke", offers=(Revoking,))
class RevokesLazily(Tcp):
    def revoke(self, tokens):
        threading.Timer(0.3, super().revoke, [tokens]).start()


@breaks("write.grants", "which has no token", offers=(Revoking,))
class IgnoresTokens(MappedTransport):
    def grant(self, slots):
        return [b"token"] * len(slots)

    def revoke(self, tokens):
        pass


@breaks("write.deadline", "did not return", slow=True, offers=(Revoking,))
class WaitsForEver(Tcp):
    def connect(self, host, descriptor, timeout):
        super().connect(host, descriptor, 3600)


@breaks("write.bad-descriptor", "accepted a descriptor")
class AcceptsGarbage(MappedTransport):
    def connect(self, host, descriptor, timeout):
        with contextlib.suppress(TransferError):
            super().connect(host, descriptor, timeout)


@breaks("write.target-death", "replaces a killed one")
class RemembersTheFirstTarget(MappedTransport):
    first = None

    def connect(self, host, descriptor, timeout):
        super().connect(host, descriptor, timeout)
        self.target = type(self).first = self.first or self.target


@breaks("write.after-close", "allocated after close")
class ReusesItsRegion(MappedTransport):
    last = None

    def allocate(self, nbytes):
        type(self).last = self.last or super().allocate(nbytes)
        return self.last


@breaks("write.no-leaks", "file descriptors", slow=True)
class LeaksASocket(MappedTransport):
    def listen(self, host, advertised):
        socket.socket().detach()
        return super().listen(host, advertised)


@breaks("write.streams", "writes at once", offers=(Multiplexing, Revoking))
class KeepsOneCallsExtents(Tcp):
    def write(self, extents):
        self.extents = extents
        time.sleep(0.05)
        return super().write(self.extents)
