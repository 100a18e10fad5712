"""Reads YAML more strictly than PyYAML does, with errors that never quote the text."""

import itertools
import re
from typing import Any

import yaml

# Aliases can make a short text stand for billions of values.
MAX_VALUES = 100_000

# What PyYAML quotes, except for single characters and its own names, such as '<scalar>'.
_QUOTED = re.compile(r""" ('(?!<)[^']{3,}'|"[^"]{3,}")(?=$|[ ,])""")
# YAML 1.1 reads 24:00 as 1440, and 010 as 8.
_NOT_DECIMAL = re.compile(r"[-+]?0\d+|.*:.*")
_NULL = "tag:yaml.org,2002:null"
_CURLY_QUOTES = ("\u201c", "\u201e", "\u2018")


class _Loader(yaml.SafeLoader):
    """Gives each value the meaning that its writer saw."""

    def resolve(self, kind: type, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and _NOT_DECIMAL.fullmatch(value):
            return self.DEFAULT_SCALAR_TAG
        return super().resolve(kind, value, implicit)

    def construct_scalar(self, node: Any) -> Any:
        text = super().construct_scalar(node)
        if not node.style and text.startswith(_CURLY_QUOTES):
            raise ValueError(f"{_line(node)} has curly quotes. Type straight ones in their place.")
        return text.rstrip("\n") if node.style in ("|", ">") else text

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuses a key that is given twice. PyYAML would keep the last."""
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise ValueError(
                        f"{key.value!r:.80} is given twice (at {_line(key)}). Keep one."
                    )
                seen.add(key.value)
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        nodes = [node]
        for one in nodes:
            if isinstance(one, yaml.SequenceNode):
                nodes += one.value
            elif isinstance(one, yaml.MappingNode):
                nodes += itertools.chain(*one.value)
            if len(nodes) > MAX_VALUES:
                raise ValueError(f"it has more than {MAX_VALUES} keys and values.")
        return super().construct_document(node)


def load(text: str) -> Any:
    """Raises `ValueError` with the line and the cause."""
    try:
        # Templates leave a "---" with nothing after it.
        roots = [root for root in yaml.compose_all(text, _Loader) if root.tag != _NULL]
        if len(roots) > 1:
            raise ValueError(f'a second document starts at {_line(roots[1])}. Remove the "---".')
        return _Loader("").construct_document(roots[0]) if roots else None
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


def _line(node: yaml.Node) -> str:
    return f"line {node.start_mark.line + 1}"
