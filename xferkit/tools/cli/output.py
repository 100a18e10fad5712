"""How commands print: a table for people, or JSON for programs."""

import argparse
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_action(
    actions: Any, name: str, action: Callable[..., int], summary: str
) -> argparse.ArgumentParser:
    """Adds one such as the `info` of `xferkit store info` to what `add_subparsers` gave."""
    command = actions.add_parser(name, help=summary, description=summary.capitalize() + ".")
    add_json_flag(command)
    command.set_defaults(action=action)
    return command


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_text(text: str) -> None:
    """Control characters in it take no effect."""
    print(_printable(text))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Cells are plain text: neither markup nor control characters in them take effect."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*(Text(_printable(str(cell))) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = 200
    console.print(table)


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
