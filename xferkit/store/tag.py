"""Whose a record is. A tag lies in the record's header, and is no part of its key."""

import struct
from collections.abc import Sequence
from hashlib import sha256
from typing import Self

import attrs

from xferkit.errors import InputError

_NAME_BYTES, _MOST_NAMES = 256, 6
_NAMESPACE_BYTES, _FINGERPRINT_BYTES = 64, 40
# The salt's digest, the model's names, the namespace and its fingerprint, each padded with zeros.
_LAYOUT = struct.Struct(f"32s{_NAME_BYTES * _MOST_NAMES}s{_NAMESPACE_BYTES}s{_FINGERPRINT_BYTES}s")
TAG_BYTES = _LAYOUT.size
_NO_SALT, _ANY_SALT = bytes(32), b"\xff" * 32


@attrs.frozen
class Tag:
    """Says whose values are, by model, namespace and tenant, so that `xferkit cache` can find them.

    Make one with `Tag.of`. It holds only a digest of the salt.
    """

    packed: bytes = attrs.field(repr=False)

    @classmethod
    def of(
        cls,
        model: str,
        *,
        salt: str | None = None,
        aliases: Sequence[str] = (),
        shared: bool = False,
        namespace: str = "",
        fingerprint: bytes = b"",
    ) -> Self:
        """`aliases` are other names of the model, of which five are kept. `shared` is for values
        that tenants of all salts use alike, so that none of them can be told to be one's own.

        A `namespace` of up to 64 bytes names those of the model's values that go together, such as
        one engine version's. Its `fingerprint` is up to 40 bytes of the caller's own meaning.
        """
        names = [model, *aliases]
        if not all(isinstance(name, str) and name and "\0" not in name for name in names):
            raise InputError(f"a model's names must be texts that are not empty, not {names!r:.80}")
        if not isinstance(salt, str | None) or (salt and shared):
            raise InputError("a tag takes a salt, which is a str, or shared=True, or neither")
        is_text = isinstance(namespace, str) and namespace.isprintable()
        if not is_text or len(namespace.encode()) > _NAMESPACE_BYTES:
            raise InputError(
                f"a namespace must be printable text of at most {_NAMESPACE_BYTES} bytes, not "
                f"{namespace!r:.80}"
            )
        if not isinstance(fingerprint, bytes) or len(fingerprint) > _FINGERPRINT_BYTES:
            raise InputError(f"a fingerprint must be bytes, and at most {_FINGERPRINT_BYTES}")
        digest = _digest(salt) if salt else _ANY_SALT if shared else _NO_SALT
        padded = b"".join(map(_padded, dict.fromkeys(names)))
        return cls(_LAYOUT.pack(digest, padded, namespace.encode(), fingerprint))

    @classmethod
    def unpack(cls, data: bytes) -> Self | None:
        """None for the zeros that a record with no tag has."""
        return cls(data) if any(_LAYOUT.unpack(data)[1][:1]) else None

    @property
    def model(self) -> str:
        return self._names()[0].rstrip(b"\0").decode(errors="replace")

    @property
    def namespace(self) -> str:
        return str(_LAYOUT.unpack(self.packed)[2].rstrip(b"\0"), errors="replace")

    @property
    def fingerprint(self) -> bytes:
        """Padded with zeros."""
        return self.packed[-_FINGERPRINT_BYTES:]

    @property
    def tenant(self) -> str:
        """The first 16 hex digits of the salt's digest. Empty with no salt, and if `shared`."""
        return "" if self.packed.startswith((_NO_SALT, _ANY_SALT)) else self.packed[:8].hex()

    @property
    def shared(self) -> bool:
        return self.packed.startswith(_ANY_SALT)

    def is_of_model(self, name: str) -> bool:
        return bool(name) and _padded(name) in self._names()

    def has_salt(self, salt: str) -> bool:
        return self.packed.startswith(_digest(salt))

    def _names(self) -> list[bytes]:
        names: bytes = _LAYOUT.unpack(self.packed)[1]
        return [names[at : at + _NAME_BYTES] for at in range(0, len(names), _NAME_BYTES)]


def _padded(name: str) -> bytes:
    """A name that is too long is most likely a path, whose end says the most."""
    return name.encode("utf-8", "surrogatepass")[-_NAME_BYTES:].ljust(_NAME_BYTES, b"\0")


def _digest(salt: str) -> bytes:
    return sha256(b"xferkit salt\0" + salt.encode("utf-8", "surrogatepass")).digest()
