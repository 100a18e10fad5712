"""A config is refused with a short `ConfigError`, or gives options that hold what they declare.

An input is tried as a file, as msgpack, which stands for keywords of any type, and line by line.
"""

import contextlib
import json
import math
import os

import attrs
import msgspec

from xferkit.config.files import merge_file, parse_bytes
from xferkit.config.options import build, fold
from xferkit.config.settings import Settings, split
from xferkit.errors import ConfigError, Unavailable
from xferkit.registry import Registry
from xferkit.runtime.address import Address

_registry = Registry({})
_OPTIONS = {}
for _name in _registry.names:
    with contextlib.suppress(Unavailable):
        _OPTIONS[fold(_name)] = _registry.options_class(_name)

_TABLES = [
    {"storage": ["memory", "file"], "file": {"path": "~/kv", "capacity": "1.5 gb", "threads": 4}},
    {"transport": "mooncake", "mooncake": {"protocol": "tcp"}, "listen": "[::1]:0", "secret": "s"},
    {"storage": "hf3fs", "hf3fs": {"path": "/3fs/kv"}, "timeout": 2.5, "insecure": "no"},
    {"pool_size": 1e9, "peers": ["a:1", "b"], "hold_timeout": None, "memory": {"capacity": 4096}},
]
SEEDS = [
    *(json.dumps(table).encode() for table in _TABLES),
    *map(msgspec.msgpack.encode, _TABLES),
    b'storage = "file"\r\ntimeout = 1_0\n[file]\ncapacity = "200GiB" # Half.\ndirect = false\n',
    'transport = "tcp"\nlisten = "localhost:7400"\ntier_rest = 1979-05-27\n'.encode("utf-16"),
    b"storage:\n- &a {plugin: file, options: {path: '$${A}'}}\n- {<<: *a, name: b}",
    b"a = " + b"[" * 2000,
    b'{"timeout": NaN, "Timeout": 1e999}',
    b'{"file": {"path": "~\\ud800"}}',
    b'{"file": {"path": "/\\ud800"}}',
]
_PLACES = [(None, field.name) for field in attrs.fields(Settings)]
_PLACES += [(name, field.name) for name, cls in _OPTIONS.items() for field in attrs.fields(cls)]
_KEYS = sorted({key for _, key in _PLACES} | set(_OPTIONS))
SEEDS += [bytes([32 + at]) + b"1" for at in range(len(_PLACES))]
WORDS = rb"null true inf nan -1 1e999 0x7f \u0000 \ud800 GiB ~ [[ ]] {} 9999999999999999999".split()
WORDS += [form.format(key).encode() for key in _KEYS for form in ('"{}":', "\n{}=")]
WORDS += map(msgspec.msgpack.encode, _KEYS)


def check(data):
    for read in (parse_bytes, _keywords, _lines):
        try:
            _accept(read(data))
        except ConfigError as error:
            assert 0 < len(str(error)) < 2000 + len(data)


def _keywords(data):
    try:
        table = msgspec.msgpack.decode(data)
    except (msgspec.DecodeError, ValueError, TypeError, OverflowError, RecursionError):
        table = None
    return table if isinstance(table, dict) else {}


def _lines(data):
    """Each line's first byte picks a known key, so that its value is always converted."""
    table = {}
    for line in filter(None, data.split(b"\n")[:4]):
        plugin, key = _PLACES[(line[0] - 32) % len(_PLACES)]
        value = line[1:].decode(errors="surrogateescape")
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
        (table.setdefault(plugin, {}) if plugin else table)[key] = value
    return table


def _accept(table):
    # These keys open another file, and the fuzzer must not wander through this machine's.
    table = {k: value for k, value in table.items() if fold(k) not in ("config", "secret_file")}
    if not table:
        return
    settings, tables = split(merge_file(table), _OPTIONS)
    assert type(settings.pool_size) is int and settings.pool_size > 0
    assert math.isfinite(settings.timeout) and settings.timeout > 0
    assert all(isinstance(name, str) for _, name in settings.selected)
    if settings.listen and (listen := Address.parse(settings.listen)):
        assert 0 <= listen.port <= 65535
    for options in (settings, *(build(_OPTIONS[n], t) for n, t in tables.items())):
        values = attrs.asdict(options)
        if "$" not in repr(values):  # Text is expanded only once.
            again = split(values, ())[0] if options is settings else build(type(options), values)
            assert again == options
        for path in (value for value in values.values() if isinstance(value, os.PathLike)):
            assert b"\0" not in os.fsencode(path)
