"""Reads YAML more strictly than PyYAML does, with errors that never quote the text."""

import re
from typing import Any

import yaml

# Aliases can make a short text stand for billions of values.
MAX_VALUES = 100_000

_QUOTED = re.compile(r" ['\"][^<].{3,}['\"]")


def load(text: str) -> Any:
    """Raises `ValueError` with the line and the cause."""
    try:
        loader = yaml.SafeLoader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _check(root)
        return loader.construct_document(root)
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
    """Refuses a key that is given twice, of which PyYAML would keep the last."""
    nodes = [root]
    for node in nodes:
        if isinstance(node, yaml.SequenceNode):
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
