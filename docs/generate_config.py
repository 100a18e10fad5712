"""Prints config.md from the options: `python docs/generate_config.py > docs/config.md`."""

import json
import tomllib
import typing
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

import attrs

from xferkit import Size
from xferkit.config.settings import Settings, TierSettings
from xferkit.config.units import show_size

INTRODUCTION = """\
# Config reference

<!-- Written by docs/generate_config.py. Change the options, then run it again. -->

One config serves as Python keywords, as vLLM's `*_connector_extra_config`, and as a YAML, TOML or
JSON file. A plugin's options stand under its name.

```yaml
storage:
  - memory
  - {plugin: file, name: nvme, options: {path: /nvme/kv, capacity: 2TiB}}
  - {plugin: file, name: shared, read_only: true, optional: true, options: {path: /nfs/kv}}
memory: {capacity: "${KV_MEMORY}"}
```

- The key `config` names a file, and keys beside it override the file's. Its first line tells its
  language. It may be UTF-8, UTF-16 or UTF-32, with any line endings.
- Sizes are bytes, or text: `"200GiB"` is binary and `"1.5 GB"` decimal. Times are seconds, or
  text such as `"90s"`, `"12h"` and `"7d"`.
- Keys, plugin names and units may have any letter case, and `-` is `_`.
- Unknown keys, options of an unused plugin, and a file that sets nothing are errors. So is an empty
  `storage`, tier's section, `path`, `directory` or `endpoint`. Remove a key to get its default.
- A path is never a URL, and may start with `~`. Unless it exists, it is refused if it has blank
  space or quotes around it, an unknown `~user`, a `$NAME`, or a template's leftovers.
- `${NAME}` in any value reads the environment, less a final newline. Quote it in YAML's `{...}` and
  `[...]`. An unset variable is an error, and so is an empty one within a text that is no secret.
- `$${` gives a literal `${`. `$(NAME)` is refused, and so is a `$NAME` that is set or is a whole
  part of a path or an address.

`xferkit.Config(**keywords)` reads a config without opening anything, and derives one for each
process of an engine: see `help(xferkit.Config)`.\
"""


def table(title: str, options: type) -> Iterator[str]:
    yield from ("", f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|")
    hints = typing.get_type_hints(options, include_extras=True)
    for field in attrs.fields(options):
        if field.default is attrs.NOTHING:
            default = "required"
        elif field.default in (None, (), "") or isinstance(field.default, attrs.Factory):
            default = "unset"
        elif hints[field.name] == Size:
            default = f'`"{show_size(field.default).replace(".0 ", "")}"`'
        else:
            default = f"`{json.dumps(field.default, default=str)}`"
        yield f"| `{field.name}` | {default} | {field.metadata['help']} |"


def page() -> Iterator[str]:
    yield INTRODUCTION
    yield from table("The connector", Settings)
    yield from table("A tier in `storage`", TierSettings)
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    for name, module in sorted(project["entry-points"]["xferkit"].items()):
        if options := getattr(import_module(module), "Options", None):
            yield from table(f"`{name}`", options)


if __name__ == "__main__":
    print(*page(), sep="\n")
