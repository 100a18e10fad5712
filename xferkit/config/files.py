"""Reads a config file, and lays keywords over it."""

import io
import json
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from xferkit.config.options import expand, fold, fold_keys, parse_path
from xferkit.errors import ConfigError

MAX_FILE_BYTES = 1 << 20

# A comment like JavaScript's gets JSON's error too, which points at it.
_JSON_START = re.compile(r'\s*(\{\s*["}/]|/[/*])')
# A table's header, or a key and an equals sign.
_TOML_LINE = re.compile(r"""\[|[\w."' \t-]+=""")
# It comes with text from a web page. In YAML it would move an option out of its table.
_NO_BREAK_SPACE = re.compile(r"""[ \t-]*(?:[\w."']+(?:-[\w"']+)* *(?:[:=] *)?)?\xa0""")
# The options that say where a tier's records go, and that have a default.
_PLACES = ("path", "directory", "endpoint")


def merge_file(values: Mapping[str, Any]) -> dict[str, Any]:
    """Lays `values` over the file that their key "config" names, if any."""
    table = fold_keys(values.items())
    if (path := table.pop("config", None)) is None:
        return table
    return read_file(expand(path, "config", allow_gaps=False), table)


def overlay(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """Both configs in one. Where both have options for a plugin, they merge option by option."""
    merged = dict(below)
    for key, value in fold_keys(above.items()).items():
        if isinstance(value, Mapping) and isinstance(merged.get(key), Mapping):
            value = fold_keys(merged[key].items()) | fold_keys(value.items())
        merged[key] = value
    return merged


def read_file(name: object, above: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The file's config, with the keys of `above` laid over it."""
    try:
        path = parse_path(name)
    except ValueError as expected:
        raise ConfigError(f"config must name a YAML, TOML or JSON file, by {expected}.") from None
    try:
        table = parse_bytes(_read(path))
        if all(map(_is_blank, table.values())):
            raise ConfigError(
                "it sets nothing. Check what should have written it. For the defaults, write "
                '"storage: file" in it, or name no file.'
            )
        merged = overlay(table, above or {})
        for key in _left_blank(table, merged):
            raise ConfigError(
                f"{key:.80} is left empty, so the cache would go to its default place. Fill it in, "
                "or remove the key."
            )
        return merged
    except OSError as error:
        raise ConfigError(f"cannot read the config file {path}: {error.strerror}.") from None
    except ValueError as error:
        raise ConfigError(f"config file {path}: {error}") from None


def _is_blank(value: object) -> bool:
    return value is None or value == {}


def _left_blank(table: Mapping[str, Any], merged: Mapping[str, Any]) -> Iterator[str]:
    """The keys of a file that say where the cache goes, but have no value, even in `merged`."""
    storage = merged.get("storage")
    if storage is None and table.get("storage", True) is None:
        yield "storage"
    for item in storage if isinstance(storage, list | tuple) else [storage or "file"]:
        tier = fold_keys(item.items()) if isinstance(item, Mapping) else {"plugin": item}
        plugin, own = fold(tier.get("plugin")), tier.get("options")
        is_from_file = storage is table.get("storage")
        if is_from_file and "options" in tier and own is None:
            yield f"options of {plugin}"
        if plugin in table and _is_blank(table[plugin]) and not (own or merged[plugin]):
            yield plugin
        written = _options(table.get(plugin)) | _options(own if is_from_file else None)
        in_force = _options(merged.get(plugin)) | _options(own)
        for key in _PLACES:
            if written.get(key, True) is None and in_force.get(key) is None:
                yield f"{plugin}.{key}"


def _options(table: object) -> dict[str, Any]:
    return fold_keys(table.items()) if isinstance(table, Mapping) else {}


def read_secret(path: Path) -> str:
    """The text of a file, less the blank space around it."""
    try:
        secret = decode_text(_read(path)).strip()
    except OSError as error:
        raise ConfigError(
            f"cannot read secret_file {path}: {error.strerror}. Check that it is mounted, and that "
            "this user may read it."
        ) from None
    except ValueError as error:
        raise ConfigError(f"secret_file {path}: {error}") from None
    if not secret:
        raise ConfigError(f"secret_file {path} is empty. Write a long random text into it.")
    return secret


def _read(path: Path) -> bytes:
    with open(os.path.expanduser(path), "rb") as file:
        return file.read(MAX_FILE_BYTES + 1)


def parse_bytes(data: bytes) -> dict[str, Any]:
    """Reads YAML, TOML or JSON. The first line tells which, since a mounted file has any name."""
    text = decode_text(data)
    for number, line in enumerate(text.split("\n"), 1):
        if _NO_BREAK_SPACE.match(line):
            raise ConfigError(f"line {number} has a no-break space. Type a plain one in its place.")
    lines = (line.strip() for line in text.splitlines())
    first = next((line for line in lines if line and not line.startswith("#")), "")
    language = "JSON" if _JSON_START.match(text) else "TOML" if _TOML_LINE.match(first) else "YAML"
    try:
        if language == "JSON":
            table = json.loads(text, object_pairs_hook=fold_keys)
        elif language == "TOML":
            table = tomllib.loads(text)
        else:
            from xferkit.config.yaml_text import load  # Most processes never need PyYAML.

            table = load(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"it is not valid {language}: {error}") from None
    if not isinstance(table, Mapping | None):
        raise ConfigError('it has no keys. Write lines like "storage: file", or TOML, or JSON.')
    return fold_keys((table or {}).items())


def decode_text(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark, and with any line ending."""
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"it is larger than the limit of {MAX_FILE_BYTES} bytes. Shorten it.")
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        raise ConfigError(f"byte {error.start} is not valid text. Save it as UTF-8.") from None
