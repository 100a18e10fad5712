import ast
import json
import re
from pathlib import Path

import pytest

import xferkit
import xferkit_conformance as conformance

DOCS = Path(__file__).parents[2] / "docs"


def test_the_list_states_every_rule(cli):
    status, out, _ = cli("conformance", "--list", "--json")
    listed = json.loads(out)
    assert status == 0 and [one["rule"] for one in listed] == conformance.rules()
    assert all(one["statement"].endswith(".") for one in listed)
    _, out, _ = cli("conformance", "--list", "--rule", "*.expiry")
    assert "Expiring" in out and "storage.opens" not in out
    assert cli("conformance")[0] == 2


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
