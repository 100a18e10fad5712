"""Prints config.md from the options: `python docs/generate_config.py > docs/config.md`."""

import json
import typing
from collections.abc import Iterator
from importlib.metadata import distribution

import attrs

from xferkit import Size
from xferkit.registry import Registry
from xferkit.settings import Settings
from xferkit.units import show_size

INTRODUCTION = """\
# Config reference

<!-- Written by docs/generate_config.py. Change the options, then run it again. -->

One config serves as Python keywords, as vLLM's `*_connector_extra_config`, and as a TOML or JSON
file. A plugin's options stand under its name.

```toml
storage = ["memory", "file"]

[file]
path = "/data/kv"
capacity = "200GiB"
```

- The key `config` names a file, and keys beside it take precedence over that file's.
- Sizes are bytes, or text: `"200GiB"` is binary and `"1.5 GB"` decimal. Times are seconds.
- Keys, plugin names and units may have any letter case, and `-` is `_`.
- A file may be UTF-8 or UTF-16, with any line endings.
- An unknown key is an error, and so are options for a plugin that the config does not use.\
"""


def table(title: str, options: type) -> Iterator[str]:
    yield from ("", f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|")
    hints = typing.get_type_hints(options, include_extras=True)
    for field in attrs.fields(options):
        if field.default is attrs.NOTHING:
            default = "required"
        elif field.default in (None, (), ""):
            default = "unset"
        elif hints[field.name] == Size:
            default = f'`"{show_size(field.default).replace(".0 ", "")}"`'
        else:
            default = f"`{json.dumps(field.default, default=str)}`"
        yield f"| `{field.name}` | {default} | {field.metadata['help']} |"


def page() -> Iterator[str]:
    yield INTRODUCTION
    yield from table("The connector", Settings)
    for name in sorted(distribution("xferkit").entry_points.select(group="xferkit").names):
        if attrs.fields(options := Registry({}).options_class(name)):
            yield from table(f"`{name}`", options)


if __name__ == "__main__":
    print(*page(), sep="\n")
