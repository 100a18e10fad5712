"""Turns what people write into an attrs class of options, by the class's annotations."""

import contextlib
import datetime
import math
import os
import re
import types
import typing
from collections.abc import Iterable, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import attrs
import msgspec

from xferkit.errors import ConfigError, suggest

T = TypeVar("T")

Size = Annotated[int, "size"]
Seconds = Annotated[float, "seconds"]
# As `Seconds`, for a time that nothing waits for, so that it may be years.
Lifetime = Annotated[float, "lifetime"]
Role = Literal["port", "directory", "capacity", "donation"]

_MAX_SIZE = 1 << 60
_TIME = re.compile(r"([0-9.]+) *([smhdw]|(?:sec|second|min|minute|hr|hour|day|week)s?)")
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_MAX_SECONDS = 1_000_000
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([kmgtp])(i?))?b?", re.ASCII)
_REFERENCE = re.compile(r"\$\$\{|\$\{(?:(\w+)\})?", re.ASCII)
# What shells and Kubernetes take for a variable. A password may have a "$" anywhere, so $NAME
# counts only if it is set, or if it stands as a whole part of a path or an address.
_BARE_NAME = re.compile(r"\$(\w{2,})", re.ASCII)
_OTHER_REFERENCE = re.compile(
    r"""\$\([A-Za-z_]\w+\)
    | (?:^|[/:]) \$\(? (?: [A-Z_][A-Z0-9_]*\)?(?:$|[/:@]) | [A-Za-z_]\w*\)?/ )
    | (?:^|[/:@._-]) \$[A-Z][A-Z0-9_]{2,} (?:$|[/:@.-])""",
    re.ASCII | re.VERBOSE,
)
# A `Path` has only one of a URL's two slashes. A Windows drive and an NFS export match too.
_URL = re.compile(r"file:|[a-z][\w+.-]*:[/\\]", re.ASCII | re.IGNORECASE)
# What is left in a path that should have been filled in, and what such a path must be instead.
_SLIPS_IN_PATHS = {
    r"^\s|\s$|^[\"']": "a path with no blank space or quotes around it",
    r"^~": 'a path whose "~" stands for a user with a home directory',
    r"^\$|\$\(?[A-Za-z_]|%[A-Z_]{3,}%": "a path that names variables only as ${NAME}",
    r"\{\{|<no value>|<nil>|^(None|null)(/|$)": "a path that its template has filled in",
}
# What YAML and TOML make of some text that has no quotes.
_UNQUOTED = (int, float, datetime.date)


def option(
    default: Any = attrs.NOTHING, *, help: str, secret: bool = False, role: Role | None = None
) -> Any:
    """Declares a field of an `Options` class. A secret one is never shown.

    `role` tells the core what the option stands for:

    - "port": a port to listen on, where 0 picks one. Each process of an engine gets its own.
    - "directory": where records are kept. Tools try the plugin in a new directory inside it.
    - "capacity": the most bytes that are kept. Tools lower it in an area of their own.
    - "donation": memory that this process gives to a shared store. A process that only looks keys
      up, or that soon ends, sets it to None.
    """
    if role not in (None, *typing.get_args(Role)):
        raise ValueError(f"no role is named {role!r}. {suggest(str(role), typing.get_args(Role))}")
    return attrs.field(default=default, repr=not secret, metadata={"help": help, "role": role})


def with_role(cls: type, role: Role) -> list[str]:
    """The names of the options of a class that have this role."""
    return [field.name for field in attrs.fields(cls) if field.metadata.get("role") == role]


def fold(name: object) -> str:
    """The one spelling of a key or a plugin's name."""
    return str(name).strip().lower().replace("-", "_")


def fold_keys(items: Iterable[tuple[Any, Any]], prefix: str = "") -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in items:
        if fold(key) in table:
            raise ConfigError(f"{prefix + fold(key)!r:.80} is given twice. Keep one.")
        table[fold(key)] = value
    return table


def as_table(table: object, prefix: str) -> dict[str, Any]:
    """A table with folded keys. None is an empty one, as YAML gives when all is commented out."""
    if not isinstance(table, Mapping | None):
        raise ConfigError(
            f"{prefix.rstrip('.')} must be a table of options, not a {type(table).__name__}."
        )
    return fold_keys((table or {}).items(), prefix)


def expand(value: Any, key: str, *, allow_gaps: bool = True) -> Any:
    """Replaces each ${NAME} in the texts of a value. No error shows the value, which may be secret.

    A config is kept and passed on as it was written, so each text is expanded only once.
    Without `allow_gaps` an empty variable in a longer text is refused: "${DIR}/kv" is not "/kv".
    """

    def replace(reference: re.Match[str]) -> str:
        if reference[0] == "$${":
            return "${"
        if not (name := reference[1]):
            raise ConfigError(
                f'{key} has a "${{" that does not start ${{NAME}}. A default is not supported. '
                'For those two characters themselves, write "$${".'
            )
        if name not in os.environ:
            raise ConfigError(
                f"{key} needs the environment variable {name:.80}, which is not set. "
                "Set it for this process, or write the value itself."
            )
        # A Kubernetes secret that was made with `echo` ends in a newline.
        text = os.environ[name].rstrip("\r\n")
        if not (text.strip() or allow_gaps or reference[0] == value):
            raise ConfigError(
                f"{key} needs the environment variable {name:.80}, which is empty. "
                "Set it for this process, or write the value itself."
            )
        return text

    if type(value) in (list, tuple):
        return type(value)(expand(item, key, allow_gaps=allow_gaps) for item in value)
    if type(value) is dict:
        return {name: expand(item, key, allow_gaps=allow_gaps) for name, item in value.items()}
    if isinstance(value, Path) and "${" in str(value) and not os.path.exists(value):
        value = str(value)
    if not isinstance(value, str):
        return value
    names_one = _OTHER_REFERENCE.search(value) or os.environ.keys() & _BARE_NAME.findall(value)
    if names_one and not os.path.exists(os.path.expanduser(value)):
        raise ConfigError(
            f"{key} seems to name an environment variable without braces. Write it as ${{NAME}}. "
            'If the "$" is part of the value, put the whole value into a variable, and name that.'
        )
    return _REFERENCE.sub(replace, value)


def build(cls: type[T], table: object, prefix: str = "") -> T:
    """An instance of `cls` from a table. `prefix` is what stands before its keys in errors."""
    fields = attrs.fields_dict(typing.cast(Any, cls))
    hints = typing.get_type_hints(cls, include_extras=True)
    values = as_table(table, prefix)
    for key, value in values.items():
        if key not in fields:
            raise ConfigError(f"unknown key {prefix + key!r:.80}. {suggest(key, fields)}")
        try:
            # A password in a URL may well be empty.
            expanded = expand(value, prefix + key, allow_gaps=not fields[key].repr)
        except RecursionError:
            raise ConfigError(f"{prefix}{key} is nested too deeply.") from None
        try:
            values[key] = convert(expanded, hints[key])
            role = fields[key].metadata.get("role")
            if role == "directory" and isinstance(values[key], str) and values[key]:
                parse_path(values[key])
            if role == "port" and not 0 <= (values[key] or 0) <= 65535:
                raise ValueError("from 0 to 65535")
        except ValueError as expected:
            found = _show(value) if fields[key].repr else "the value given"
            quote = (
                " Put it in quotes."
                if isinstance(value, _UNQUOTED) and str(expected) == "text"
                else ""
            )
            raise ConfigError(f"{prefix}{key} must be {expected}, not {found}.{quote}") from None
    for key, field in fields.items():
        if key not in values and field.default is attrs.NOTHING:
            raise ConfigError(f"{prefix}{key} is not set. {field.metadata.get('help', '')}")
    try:
        return cls(**values)
    except ConfigError:
        raise
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{prefix.rstrip('.') or 'config'}: {error}") from None


def parse_size(value: object) -> int:
    """Bytes from a number, or from text such as "200GiB" (binary) or "1.5 gb" (decimal)."""
    size = 0
    if isinstance(value, str):
        if match := _SIZE.fullmatch(" ".join(value.lower().split())):
            number, prefix, binary = match.groups()
            power = " kmgtp".index(prefix or " ")
            size = int(Fraction(number) * (1024 if binary else 1000) ** power)
    elif type(value) is int or (type(value) is float and value.is_integer()):
        size = int(value)
    if not 0 < size <= _MAX_SIZE:
        raise ValueError('a positive size, in bytes or as text like "200GiB"')
    return size


def parse_seconds(value: object, most: int = 1_000_000_000) -> float:
    """Seconds from a number, or from text such as "90s", "30 min", "12h" or "7 days"."""
    wanted = f'a number of seconds above 0 and up to {most}, or a time like "12h" or "7d"'
    unit = 1
    if isinstance(value, str) and (match := _TIME.fullmatch(value.strip().lower())):
        if value.strip().endswith("M") and most > _MAX_SECONDS:
            raise ValueError('a time like "90min" or "90d", since "M" may mean minutes or months')
        value, unit = match[1], _SECONDS_IN[match[2][0]]
    if not 0 < (seconds := _number(value, float, wanted) * unit) <= most:
        raise ValueError(wanted)
    return float(seconds)


def _show(value: object) -> str:
    if isinstance(value, Path):
        value = str(value)
    if isinstance(value, str) and _URL.match(value) and "@" in value:
        return "this URL"  # It may hold a password.
    # A table may hold a secret, and the repr of a huge integer raises.
    if isinstance(value, str | float | None) or (isinstance(value, int) and abs(value) < 1 << 99):
        return f"{value!r:.80}"
    return f"this {type(value).__name__}"


def _number(value: object, kind: type[int] | type[float], expected: str) -> Any:
    with contextlib.suppress(ValueError, OverflowError, msgspec.ValidationError):
        if isinstance(value, str):
            value = kind(value)  # msgspec would refuse "07500", ".5" and "1_000".
        if math.isfinite(number := msgspec.convert(value, kind, strict=False)):
            return number
    raise ValueError(expected)


def parse_path(value: Any) -> Path:
    """Refuses what would name another place than its writer meant, unless that place exists."""
    try:
        # JSON can spell a lone surrogate, which no file name can hold.
        is_text = isinstance(os.fspath(value), str) and b"\0" not in os.fsencode(value)
        text = os.path.expanduser(value) if is_text else ""
    except (TypeError, ValueError):
        text = ""
    if not text:
        raise ValueError("a path")
    if _URL.match(text.strip()):
        raise ValueError('a plain path like "/mnt/kv", with no "file://" or other scheme')
    for slip, wanted in _SLIPS_IN_PATHS.items():
        if re.search(slip, text) and not os.path.exists(text):
            raise ValueError(wanted)
    return Path(text)


def convert(value: Any, hint: Any) -> Any:
    """The value as the type `hint`. Raises a ValueError that says what was expected."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        if value is None and type(None) in arguments:
            return None
        expected = []
        for argument in arguments:
            try:
                if argument is not type(None):
                    return convert(value, argument)
            except ValueError as error:
                expected.append(str(error))
        raise ValueError(" or ".join(expected))
    if origin is Literal:
        for choice in arguments:
            if fold(_show(value).strip("'")) == fold(choice):
                return choice
        raise ValueError("one of " + ", ".join(f'"{choice}"' for choice in arguments))
    if origin is tuple:
        items = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return tuple(convert(item, arguments[0]) for item in items)
    if hint == Size:
        return parse_size(value)
    if hint == Seconds:
        return parse_seconds(value, _MAX_SECONDS)
    if hint == Lifetime:
        return parse_seconds(value)
    if hint is bool:
        try:
            return attrs.converters.to_bool(fold(value) if isinstance(value, str) else value)
        except (TypeError, ValueError, RecursionError):
            raise ValueError("true or false") from None
    if hint in (int, float):
        return _number(value, hint, "a whole number" if hint is int else "a number")
    if hint is Path:
        return parse_path(value)
    if hint is str and not isinstance(value, str):
        raise ValueError("text")
    return value
