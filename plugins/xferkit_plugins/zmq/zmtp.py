"""As much of ZMTP 3.0, ZeroMQ's wire protocol, as messages of one part need.

Each side sends a signature and a READY command, and messages follow. A frame is a byte of flags,
a size and a body.
"""

from xferkit import MAX_MESSAGE_BYTES

_MORE, _LONG, _COMMAND = 1, 2, 4
_SIGNATURE = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0")


def opening(socket_type: bytes) -> bytes:
    ready = b"\x05READY\x0bSocket-Type" + len(socket_type).to_bytes(4) + socket_type
    return _SIGNATURE + bytes([_COMMAND, len(ready)]) + ready


def frame(message: bytes) -> bytes:
    if len(message) < 256:
        return bytes([0, len(message)]) + message
    return bytes([_LONG]) + len(message).to_bytes(8) + message


class Parser:
    """Reads one connection. It keeps no more than the start of one frame."""

    def __init__(self) -> None:
        self.unread = bytearray()
        # Whether the peer's READY has come. libzmq hangs up on a message that is sent sooner.
        self.ready = False
        self._signed = False

    def feed(self, data: bytes) -> list[bytes]:
        """The messages that the data completes. Raises `ConnectionError` for what is not valid."""
        unread, messages = self.unread, []
        unread += data
        if not self._signed:
            if len(unread) < len(_SIGNATURE):
                return []
            if unread[0] != 0xFF or unread[10] < 3 or unread[12:32] != _SIGNATURE[12:32]:
                raise ConnectionError("the peer does not speak ZMTP 3")
            del unread[: len(_SIGNATURE)]
            self._signed = True
        while unread and len(unread) >= (start := 9 if unread[0] & _LONG else 2):
            flags, size = unread[0], int.from_bytes(unread[1:start])
            if flags & _MORE or size > MAX_MESSAGE_BYTES:
                raise ConnectionError("the message is too large, or has several parts")
            if len(unread) < start + size:
                break
            if flags & _COMMAND:
                self.ready = True
            else:
                messages.append(bytes(unread[start : start + size]))
            del unread[: start + size]
        return messages
