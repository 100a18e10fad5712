"""Format 1, spelt out from docs/formats.md alone. Stores like this exist: never change it."""

import hashlib
import json
import struct

import pytest
import torch
import xxhash

import xferkit
from tests.support import pattern, raw, same

PART = 4 << 20
VALUES = {"small/é": pattern((3, 5), torch.bfloat16), "large": pattern((PART + 9,), torch.uint8)}


def records(key, value, save_id=7, version=1):
    data, text = raw(value), key.encode()
    for part, start in enumerate(range(0, len(data), PART)):
        payload, header = data[start : start + PART], bytearray(4096)
        name = hashlib.sha256(struct.pack("<I", part) + text).digest()
        dtype = str(value.dtype).removeprefix("torch.").encode()
        struct.pack_into("<8s", header, 0, b"XFERKIT")
        struct.pack_into("<II", header, 16, version, part)
        struct.pack_into("<QQ32s", header, 24, xxhash.xxh3_64_intdigest(payload), save_id, name)
        struct.pack_into(f"<32sQ{value.dim()}Q", header, 72, dtype, value.dim(), *value.shape)
        struct.pack_into("<Q2048s", header, 368, len(text), text)
        struct.pack_into("<Q", header, 8, xxhash.xxh3_64_intdigest(header[16:]))
        yield f"records/{name.hex()[:2]}/{name.hex()}.xfk", bytes(header) + payload


def write_store(root, files, version=1):
    for path, data in [*files, ("xferkit-store.json", json.dumps({"format": version}).encode())]:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(data)


def contents(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


def test_a_store_of_format_1_opens_whole(root):
    write_store(root, [file for pair in VALUES.items() for file in records(*pair)])
    with xferkit.Connector(file={"path": root}) as connector:
        loaded = connector.load(VALUES).result()
    assert all(same(loaded[key], value) for key, value in VALUES.items())


def test_what_is_saved_is_format_1(store, root):
    store.save(VALUES).result()
    (save_id,) = struct.unpack_from("<Q", next(root.glob("records/*/*")).read_bytes(), 32)
    found = {str(path.relative_to(root)): path.read_bytes() for path in root.glob("records/*/*")}
    assert found == dict(file for pair in VALUES.items() for file in records(*pair, save_id))
    assert json.loads((root / "xferkit-store.json").read_text()) == {"format": 1}


def test_a_directory_of_a_newer_format_is_refused_and_left_untouched(root):
    write_store(root, records("a", pattern((4,))), version=2)
    before = contents(root)
    with pytest.raises(xferkit.ConfigError, match=r"store format 2.*Upgrade xferkit"):
        xferkit.Connector(file={"path": root, "capacity": 1})
    assert contents(root) == before


def test_a_record_of_a_newer_format_is_a_miss_and_is_kept(store, root):
    [(path, data)] = records("a", pattern((4,)), version=3)
    write_store(root, [(path, data)])
    assert store.load(["a"]).result() == {}
    assert (root / path).read_bytes() == data


def test_parts_of_two_saves_are_never_put_together(store, root):
    first, _ = records("a", VALUES["large"], save_id=1)
    _, second = records("a", VALUES["large"].flip(0), save_id=2)
    write_store(root, [first, second])
    assert store.load(["a"]).result() == {}
