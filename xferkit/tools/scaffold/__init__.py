"""Writes the package of a new plugin, from a template that passes the conformance suite."""

import importlib.util
import re
import shutil
from importlib import resources
from importlib.metadata import entry_points
from pathlib import Path

import attrs

from xferkit.config.options import fold
from xferkit.config.settings import Settings
from xferkit.errors import InputError
from xferkit.hookspecs import HOOKS

# Each hook, and the config key that selects a plugin for it.
KEYS = {hook.removeprefix("xferkit_"): key for key, hook in HOOKS.items()}
_NAME = re.compile(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", re.ASCII | re.IGNORECASE)
_MAX_NAME = 64


def write_plugin(name: str, hook: str) -> list[str]:
    """Makes the folder `name` in the current directory, and gives the paths of its files."""
    _check_name(name)
    files = _files(name, hook)
    _write(Path(name), files)
    return list(files)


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
    words = {"NAME": name, "MODULE": module, "HOOK": hook, "KEY": KEYS[hook]}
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
