"""Namespaces: the records of one model that can hit each other, and why two such sets cannot.

A namespace covers all that a key depends on, apart from the request. A record's tag has its name,
and a *fingerprint*: vLLM's version, and a few bytes of the digest of each other part. So two
namespaces can be compared by one record of each. This module does not import vLLM, since
`xferkit cache` uses it too.
"""

import re
from collections.abc import Mapping
from hashlib import sha256
from typing import NamedTuple, Self

from xferkit import Tag

VERSION = "vLLM version"
LAYOUT = "KV layout"
STAGES = "pipeline stages"
RESET = "connector reset"
# Stored fingerprints have the parts in this order, so a new one goes at the end.
PARTS = (
    "weights",
    "model config",
    "dtype",
    "quantisation",
    "media processing",
    "draft model",
    LAYOUT,
    STAGES,
    RESET,
)
_VERSION_BYTES, _PART_BYTES = 2, 3
# Of a longer label, so much of its end fits in a tag beside the rest of the name.
_LABEL_BYTES = 48
# vLLM's keys start with a kind of cache and a model's label, in either order.
_KEY = re.compile(rb"(kv)/([^/]*-[0-9a-f]{16})/|([^/]*-[0-9a-f]{16})/(encoder)/")


class Namespace(NamedTuple):
    # "kv" or "encoder".
    cache: str
    # The label in its keys, which covers the model but neither the layout, stages nor a reset.
    label: str
    name: str
    # Empty for records that were saved before tags had one.
    fingerprint: bytes = b""

    @classmethod
    def of(cls, cache: str, label: str, version: tuple[int, int], parts: Mapping[str, str]) -> Self:
        """`parts` has a digest for those of `PARTS` that apply."""
        digests = (sha256(parts.get(part, "").encode()).digest()[:_PART_BYTES] for part in PARTS)
        name = _name_in_keys(cache, label)
        if beyond_label := "".join(parts.get(part, "") for part in (LAYOUT, STAGES, RESET)):
            name += f"-{sha256(beyond_label.encode()).hexdigest()[:8]}"
        return cls(cache, label, name, bytes(version) + b"".join(digests))

    @classmethod
    def of_record(cls, key: bytes, tag: Tag | None) -> Self | None:
        """None for a record that is not vLLM's, unless its tag names a namespace."""
        cache = label = ""
        if found := _KEY.match(key):
            cache = (found[1] or found[4]).decode()
            label = (found[2] or found[3]).decode(errors="replace")
        if tag and tag.namespace:
            return cls(cache, label, tag.namespace, tag.fingerprint)
        return cls(cache, label, _name_in_keys(cache, label)) if found else None

    @property
    def version(self) -> str:
        """That of the vLLM which saved it, or empty if that is not known."""
        is_known = self.cache and any(self.fingerprint)
        return ".".join(map(str, self.fingerprint[:_VERSION_BYTES])) if is_known else ""

    def may_lie_in(self, name: str) -> bool:
        """Whether its records do not say all of their namespace, which may be that of this name."""
        return not self.fingerprint and name.startswith(f"{self.name}-")

    def differences(self, other: "Namespace") -> list[str]:
        """The parts that differ. Both must have a fingerprint."""
        found = [] if self.version == other.version else [VERSION]
        for number, part in enumerate(PARTS):
            at = _VERSION_BYTES + number * _PART_BYTES
            if self.fingerprint[at : at + _PART_BYTES] != other.fingerprint[at : at + _PART_BYTES]:
                found.append(part)
        return found


def _name_in_keys(cache: str, label: str) -> str:
    return f"{label.encode()[-_LABEL_BYTES:].decode(errors='ignore')}-{cache}"
