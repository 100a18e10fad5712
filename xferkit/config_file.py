"""Reads a config file, and lays keywords over it."""

import io
import json
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from xferkit.errors import ConfigError
from xferkit.options import fold_keys

MAX_FILE_BYTES = 1 << 20


def merge_file(values: Mapping[str, Any]) -> dict[str, Any]:
    """Lays `values` over the file that their key "config" names, if any."""
    table = fold_keys(values.items())
    if (path := table.pop("config", None)) is None:
        return table
    if not isinstance(path, str | os.PathLike):
        raise ConfigError("config must be the path of a TOML or JSON file.")
    return overlay(read_file(Path(path)), table)


def overlay(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """Both configs in one. Where both have options for a plugin, they merge option by option."""
    merged = dict(below)
    for key, value in fold_keys(above.items()).items():
        if isinstance(value, Mapping) and isinstance(merged.get(key), Mapping):
            value = fold_keys(merged[key].items()) | fold_keys(value.items())
        merged[key] = value
    return merged


def read_file(path: Path) -> dict[str, Any]:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return parse_bytes(file.read(MAX_FILE_BYTES + 1))
    except OSError as error:
        raise ConfigError(f"cannot read the config file {path}: {error.strerror}.") from None
    except ValueError as error:
        raise ConfigError(f"config file {path}: {error}") from None


def parse_bytes(data: bytes) -> dict[str, Any]:
    """Reads TOML or JSON, told apart by content, as any editor saves it."""
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"it is larger than the limit of {MAX_FILE_BYTES} bytes.")
    text = decode_text(data)
    is_json = text.lstrip().startswith("{")
    try:
        table = json.loads(text, object_pairs_hook=fold_keys) if is_json else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"it is not valid {'JSON' if is_json else 'TOML'}: {error}") from None
    return fold_keys(table.items())


def decode_text(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark, and with any line ending."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        raise ConfigError(f"byte {error.start} is not valid text. Save it as UTF-8.") from None
