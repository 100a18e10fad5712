"""`xferkit new-plugin`"""

import argparse
import importlib.util
import re
import shutil
from importlib import resources
from importlib.metadata import entry_points
from pathlib import Path

import attrs

from xferkit.cli.output import add_json_flag, print_json
from xferkit.config import Settings
from xferkit.errors import InputError
from xferkit.hookspecs import HOOKS
from xferkit.options import fold

# Each hook, and the config key that selects a plugin for it.
_KEYS = {hook.removeprefix("xferkit_"): key for key, hook in HOOKS.items()}
_NAME = re.compile(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", re.ASCII | re.IGNORECASE)
_MAX_NAME = 64


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the plugin's name, and the folder to write")
    parser.add_argument(
        "--hook", choices=sorted(_KEYS), default="storage", help="what it does (default: storage)"
    )
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    name, folder = args.name, Path(args.name)
    _check_name(name)
    files = _files(name, args.hook)
    _write(folder, files)
    if args.json:
        print_json({"name": name, "hook": args.hook, "files": [f"{name}/{one}" for one in files]})
    else:
        print(
            f"Wrote a working {args.hook} plugin:", *(f"  {name}/{one}" for one in files), sep="\n"
        )
        print(f"Next:\n  pip install --editable ./{name}\n  xferkit conformance {name}")
    return 0


def _check_name(name: str) -> None:
    if len(name) > _MAX_NAME or not _NAME.fullmatch(name):
        raise InputError(
            f"{name!r:.80} cannot name a plugin. Use up to {_MAX_NAME} letters and digits, with a "
            'letter first and single dashes between words, like "my-store".'
        )
    if fold(name) in ("config", *attrs.fields_dict(Settings)):
        raise InputError(f'"{name}" is a key of xferkit\'s own config. Choose another name.')
    if fold(name) in {fold(one.name) for one in entry_points(group="xferkit")}:
        raise InputError(f'a plugin named "{name}" is installed already. Choose another name.')
    if importlib.util.find_spec(module := f"xferkit_{fold(name)}"):
        raise InputError(f"its module would hide {module}, which exists. Choose another name.")


def _files(name: str, hook: str) -> dict[str, str]:
    """The plugins among the templates are real modules, so they are linted and tested as such."""
    module = f"xferkit_{fold(name)}"
    sources = {
        "pyproject.toml": "pyproject.tmpl",
        "README.md": "readme.tmpl",
        f"{module}/__init__.py": f"{hook}.py",
        "tests/test_conformance.py": "test.tmpl",
    }
    if hook in ("reservation", "notify"):
        sources[f"{module}/link.py"] = "link.py"
    words = {"NAME": name, "MODULE": module, "HOOK": hook, "KEY": _KEYS[hook]}
    templates = resources.files(__name__) / "templates"
    return {
        path: re.sub(r"@([A-Z]+)@", lambda m: words[m[1]], (templates / source).read_text("utf-8"))
        for path, source in sources.items()
    }


def _write(folder: Path, files: dict[str, str]) -> None:
    made = False
    try:
        folder.mkdir()
        made = True
        for path, text in files.items():
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).write_text(text, encoding="utf-8")
    except FileExistsError:
        raise InputError(f"{folder} exists already. Move it, or choose another name.") from None
    except OSError as error:
        if made:
            shutil.rmtree(folder, ignore_errors=True)
        raise InputError(
            f"cannot write {folder}: {error.strerror}. Run this in a directory that you can write."
        ) from None
