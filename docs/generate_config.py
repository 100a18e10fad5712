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

- The key `config` names a file, and keys beside it take precedence over that file's.
- A file's first line tells its language, whatever its name. It may be UTF-8, UTF-16 or UTF-32, with
  any line endings.
- Sizes are bytes, or text: `"200GiB"` is binary and `"1.5 GB"` decimal. Times are seconds, or
  text such as `"90s"`, `"12h"` and `"7d"`.
- Keys, plugin names and units may have any letter case, and `-` is `_`.
- An unknown key is an error, and so are options for a plugin that the config does not use.
- A file that sets nothing is an error. So is one that leaves `storage`, a tier's section, or a tier's
  `path`, `directory` or `endpoint` empty. Remove a key to get its default.
- A path is never a URL, and may start with `~`. Unless it exists, it is refused if it has blank space
  or quotes around it, an unknown `~user`, a `$NAME`, or what a template leaves, such as `<no value>`.

| To | Write | Notes |
|---|---|---|
| Read the environment | `${NAME}` in any text | It can give a number or a size too. An unset variable is an error, and so is an empty one inside a longer text that is no secret. A final newline is dropped. In YAML's `{...}` and `[...]` it needs quotes. |
| Keep `${` as it is | `$${` | `$(NAME)` is refused with a hint, and so is a `$NAME` that is set or that is a whole part of a path or an address. A path that exists under that name is taken as it is. |
| Keep the secret out of the config | `secret_file`, or `secret: ${NAME}` | The file is read as a connector starts, less the blank space around its text. |
| Use one plugin for several tiers | A table in `storage` with a `name` | Options under the plugin's own name are the defaults of all its tiers. |

`xferkit.Config(**keywords)` reads a config without opening anything. An engine's adapter derives each
process's connector from it: see `help(xferkit.Config)`.\
"""  # noqa: E501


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
