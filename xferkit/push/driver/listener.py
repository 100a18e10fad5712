"""The end of a session that listens. Only fresh, authentic messages get past it."""

import ipaddress
import secrets
from collections import OrderedDict
from collections.abc import Callable

import attrs

from xferkit.config.settings import Settings
from xferkit.errors import ConfigError, InputError, Unavailable
from xferkit.push.driver.advertising import own_host
from xferkit.push.protocol import messages as m
from xferkit.push.protocol.wire import Frame, Session, Type, Wire
from xferkit.runtime.address import Address, resolve

Send = Callable[[bytes], None]

_MAX_SESSIONS = 4096


@attrs.frozen
class Where:
    """The numeric host to bind, its port, and the host that peers are told."""

    host: str
    port: int
    advertised: str


def locate(settings: Settings) -> Where:
    assert settings.listen is not None
    text = settings.listen.strip()
    listen = Address.parse(text, default_host="127.0.0.1")
    if listen is None:
        raise ConfigError(
            f'listen must be HOST:PORT, like "127.0.0.1:7400" or "[::1]:0", not {text!r:.80}.'
        )
    try:
        host = resolve(listen.host)
    except OSError as error:
        raise ConfigError(f"listen: cannot resolve {listen.host!r} ({error}).") from None
    ip = ipaddress.ip_address(host)
    if not (ip.is_loopback or settings.secret or settings.insecure):
        raise ConfigError(
            f'listen = "{text}" lets other hosts push tensors to this process. Set the same secret '
            "on both sides, or insecure = true on a network that you trust."
        )
    advertised = listen.host
    if settings.advertise is not None:
        advertised = settings.advertise.strip().strip("[]")
        if not Address.parse(str(Address(advertised, 0))):
            raise ConfigError(f"advertise must be a host with no port, not {advertised!r:.80}.")
    elif ip.is_unspecified:
        advertised = own_host(settings.peer_list, ipv6=ip.version == 6)
    return Where(host, listen.port, advertised)


def bind(listen: Callable[..., int], key: str, at: Address, callback: Callable[..., None]) -> int:
    """Calls a control plugin's `listen`. `key` is the setting that names the port."""
    try:
        return listen(*at, callback)
    except OSError as error:
        raise Unavailable(
            f"cannot listen on {at}: {error.strerror or error}",
            f"Set {key} to a free port of this host, or to port 0, which picks one.",
        ) from None


@attrs.define
class _Visitor:
    session: Session
    reply: Send


class Gate:
    """Used on the loop, except for `introduce`."""

    def __init__(self, wire: Wire) -> None:
        self.terms: m.Terms | None = None
        self._card: bytes | None = None
        self._wire = wire
        # A HELLO can be replayed, so sessions that have sent nothing else are kept apart. A flood
        # of them cannot push out a real sender's.
        self._unproven: OrderedDict[int, _Visitor] = OrderedDict()
        self._proven: OrderedDict[int, _Visitor] = OrderedDict()

    def introduce(self, card: object) -> None:
        if not isinstance(card, bytes) or len(card) > m.MAX_CARD_BYTES:
            raise InputError(f"a card must be bytes, and up to {m.MAX_CARD_BYTES} of them")
        self._card = card

    def admit(self, frame: Frame, expected: Type, reply: Send | None) -> bool:
        """Whether the frame is a sound HELLO, which is answered here, or a fresh one of the
        `expected` type. Notices come with no `reply`."""
        if frame.type == Type.HELLO and reply:
            self._welcome(frame, reply)
            return frame.authentic
        if not frame.authentic or frame.type != expected:
            return False
        caller = self._proven.get(frame.session) or self._unproven.pop(frame.session, None)
        if caller is None:
            if reply:
                reply(self._wire.pack(Type.STALE, frame.session, 0))
            return False
        if not caller.session.accept(frame.number):
            return False
        _keep(self._proven, caller)
        caller.reply = reply or caller.reply
        return True

    def send(self, session: int, type: Type, body: m.Replies | m.MessageReceipt) -> None:
        if caller := self._proven.get(session):
            caller.reply(caller.session.pack(type, body))

    def _welcome(self, frame: Frame, reply: Send) -> None:
        if not frame.authentic:
            reply(self._wire.pack(Type.REJECT, 0, frame.number))
            return
        session = Session(self._wire, secrets.randbits(64))
        welcome = m.Welcome(self._card, self.terms)
        _keep(self._unproven, _Visitor(session, reply))
        reply(self._wire.pack(Type.WELCOME, session.id, frame.number, welcome))


def _keep(callers: OrderedDict[int, _Visitor], caller: _Visitor) -> None:
    callers[caller.session.id] = caller
    callers.move_to_end(caller.session.id)
    if len(callers) > _MAX_SESSIONS:
        callers.popitem(last=False)
