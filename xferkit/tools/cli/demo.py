"""`xferkit demo`"""

import argparse
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from xferkit.config.files import MAX_FILE_BYTES, decode_text
from xferkit.errors import InputError
from xferkit.tools import demo
from xferkit.tools.cli.output import add_json_flag, print_json, print_table


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", type=Path, metavar="FILE", help="your own prompt")
    parser.add_argument(
        "--model", default=demo.MODEL, help="a name on the Hugging Face hub, or a folder"
    )
    parser.add_argument("--config", metavar="FILE", help="storage to use (default: a temp folder)")
    parser.add_argument("--resume", action="store_true", help=argparse.SUPPRESS)
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    if args.resume:
        print(json.dumps(attrs.asdict(demo.resume(**json.load(sys.stdin)))))
        return 0
    text = _read_prompt(args.prompt) if args.prompt else demo.built_in_prompt()
    report = demo.run(text, args.model, args.config, lambda step: print(step, file=sys.stderr))
    if args.json:
        print_json(report)
    else:
        _print(report)
    return 0 if report["same_bytes"] and report["same_continuation"] else 1


def _read_prompt(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            return decode_text(file.read(MAX_FILE_BYTES + 1))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the prompt {path}: {error}") from None


def _print(report: Mapping[str, Any]) -> None:
    computed, loaded = report["computed_seconds"], report["loaded_seconds"]
    rows = [
        (
            "prompt",
            f"{report['prompt_tokens']:,} tokens, {report['kv_bytes'] / 2**20:.0f} MiB of KV",
        ),
        ("first token, computed", f"{computed * 1e3:,.0f} ms"),
        ("first token, loaded", f"{loaded * 1e3:,.0f} ms ({computed / loaded:.1f}x as fast)"),
        ("same bytes", "yes" if report["same_bytes"] else "NO"),
        ("same continuation", "yes" if report["same_continuation"] else "NO"),
        ("continuation", repr(report["continuation"])),
    ]
    print_table((report["model"], f"on {report['device']}"), rows)
