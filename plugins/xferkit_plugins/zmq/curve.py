"""Keys for CURVE, ZeroMQ's encryption. Whoever has the secret derives the same ones."""

import hmac

import zmq
from zmq.utils import z85

from xferkit import Unavailable
from xferkit_plugins.zmq.sockets import Options, Reader


class CurveKeys:
    def __init__(self, secret: str) -> None:
        if not zmq.has("curve"):
            raise Unavailable(
                "this libzmq lacks CURVE, which a secret needs.", "Install pyzmq from its wheel."
            )
        server, client = _derive(secret, b"server"), _derive(secret, b"client")
        self._client_public = zmq.curve_public(client)
        self.server_options: Options = {zmq.CURVE_SERVER: 1, zmq.CURVE_SECRETKEY: server}
        self.client_options: Options = {
            zmq.CURVE_SERVERKEY: zmq.curve_public(server),
            zmq.CURVE_PUBLICKEY: self._client_public,
            zmq.CURVE_SECRETKEY: client,
        }

    def check_clients(self, reader: Reader) -> None:
        """Answers libzmq's question about each client (ZAP). Otherwise it admits any key."""

        def answer(request: list[zmq.Frame]) -> None:
            version, number, *_, key = (part.bytes for part in request)
            known = hmac.compare_digest(key, z85.decode(self._client_public))
            handler.send_parts([version, number, b"200" if known else b"400", b"", b"", b""])

        handler = reader.open(zmq.REP, {}, answer)
        handler.call(zmq.Socket.bind, "inproc://zeromq.zap.01")


def _derive(secret: str, role: bytes) -> bytes:
    material = secret.encode(errors="surrogatepass")
    return z85.encode(hmac.digest(material, b"xferkit zmq " + role, "sha256"))
