import ast
import re
from pathlib import Path

import pytest

import xferkit
import xferkit_conformance as conformance

DOCS = Path(__file__).parents[2] / "docs"


def test_the_contracts_state_every_rule_under_its_name_and_no_other():
    text = (DOCS / "contracts.md").read_text()
    cells = re.findall(r"^\| (`\w+\.[a-z-]+`(?:, `\w+\.[a-z-]+`)*) \| \S", text, re.MULTILINE)
    stated = [name.strip("`") for cell in cells for name in cell.split(", ")]
    assert sorted(stated) == sorted(conformance.rules())


@pytest.mark.parametrize("example", ["valkey", "nixl"])
def test_an_example_is_short_and_uses_public_names_only(example):
    source = (DOCS / "examples" / f"xferkit-{example}" / f"xferkit_{example}.py").read_text()
    assert len(source.splitlines()) <= 150
    assert not re.search(r"(from|import) xferkit[._]", source)
    used = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module == "xferkit":
            used |= {one.name for one in node.names}
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "xferkit":
            used.add(node.attr)
    assert "hookimpl" in used and used <= set(xferkit.__all__)
