import re
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"
_EXAMPLE = re.compile(r"^(<!-- not run: .+ -->\n+)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def examples(page):
    return [code for marked, code in _EXAMPLE.findall(page.read_text("utf-8")) if not marked]


PAGES = [page for page in sorted(DOCS.glob("*.md")) if examples(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(page, tmp_path):
    (tmp_path / "examples.py").write_text("\n".join(examples(page)), "utf-8")
    done = subprocess.run(
        [sys.executable, "examples.py"], cwd=tmp_path, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr


def test_the_python_guide_is_among_them():
    assert DOCS / "python.md" in PAGES


def test_the_config_reference_is_current():
    generated = subprocess.check_output([sys.executable, DOCS / "generate_config.py"], timeout=200)
    assert generated == (DOCS / "config.md").read_bytes(), "run docs/generate_config.py"
