"""Reads YAML more strictly than PyYAML does, with errors that never quote the text."""

import re
from typing import Any

import yaml

# Aliases can make a short text stand for billions of values.
MAX_VALUES = 100_000

# What PyYAML quotes, except for single characters and its own names, such as '<scalar>'.
_QUOTED = re.compile(r""" ('(?!<)[^']{3,}'|"[^"]{3,}")(?=$|[ ,])""")
# YAML 1.1 reads 24:00 as 1440, and 010 as 8.
_NOT_DECIMAL = re.compile(r"[-+]?0\d+|.*:.*")
_TEXT, _INT, _FLOAT, _NULL = (f"tag:yaml.org,2002:{tag}" for tag in ("str", "int", "float", "null"))


def load(text: str) -> Any:
    """Raises `ValueError` with the line and the cause."""
    try:
        # Templates leave a "---" with nothing after it.
        roots = [root for root in yaml.compose_all(text, yaml.SafeLoader) if root.tag != _NULL]
        if not roots:
            return None
        if len(roots) > 1:
            line = roots[1].start_mark.line + 1
            raise ValueError(f'a second document starts at line {line}. Remove the "---".')
        _check(roots[0])
        return yaml.SafeLoader("").construct_document(roots[0])
    except yaml.MarkedYAMLError as error:
        # The line, or an alias or a tag in it, may be a secret.
        problem, mark = _QUOTED.sub("", error.problem or ""), error.problem_mark
        where = f" (at line {mark.line + 1}, column {mark.column + 1})" if mark else ""
        raise ValueError(
            f"{problem}{where}. Indent with spaces, and put quotes around a text that has any of "
            "* & ! [ ] { } # or a colon before a space."
        ) from None
    except yaml.YAMLError:
        raise ValueError("it has a control character. Remove that.") from None
    except (TypeError, LookupError, AttributeError, OverflowError):
        raise ValueError("a value does not fit its !!tag. Remove the tag.") from None


def _check(root: yaml.Node) -> None:
    """Mends each value, and refuses a key that is given twice. PyYAML would keep the last."""
    nodes = [root]
    for node in nodes:
        if isinstance(node, yaml.ScalarNode):
            _mend(node)
        elif isinstance(node, yaml.SequenceNode):
            nodes += node.value
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                if isinstance(key, yaml.ScalarNode):
                    if key.value in seen:
                        line = key.start_mark.line + 1
                        raise ValueError(
                            f"{key.value!r:.80} is given twice (at line {line}). Keep one."
                        )
                    seen.add(key.value)
                nodes += (key, value)
        if len(nodes) > MAX_VALUES:
            raise ValueError(f"it has more than {MAX_VALUES} keys and values.")


def _mend(node: yaml.ScalarNode) -> None:
    """Makes a value mean what its writer saw."""
    if node.tag in (_INT, _FLOAT) and _NOT_DECIMAL.fullmatch(node.value):
        node.tag = _TEXT
    elif node.style in ("|", ">"):
        node.value = node.value.rstrip("\n")
    elif not node.style and node.value.startswith(("\u201c", "\u201e", "\u2018")):
        line = node.start_mark.line + 1
        raise ValueError(f"line {line} has curly quotes. Type straight ones in their place.")
