"""Draws figures: a panel for each case, and a bar for each contender."""

import importlib
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from xferkit.errors import InputError, Unavailable
from xferkit.tools.bench.harness import Figure

_FORMATS = (".png", ".svg", ".pdf")
_OURS, _OTHERS = "#1f6fb2", "#b4bcc4"
_STYLE = {
    "font.size": 9,
    "text.parse_math": False,
    "svg.fonttype": "none",
    # With no date either, the same figures give the same file.
    "svg.hashsalt": "xferkit",
}
_UNDATED = {".svg": {"Date": None}, ".pdf": {"CreationDate": None}}


def check(path: Path) -> None:
    """Raises now what `draw` would raise after a long run."""
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"--plot must end in {' or '.join(_FORMATS)}, and {path} does not.")
    if not path.parent.is_dir():
        raise InputError(f"--plot: {path.parent} is not a directory. Create it, or choose another.")
    try:
        importlib.import_module("matplotlib")
    except ImportError:
        raise Unavailable("--plot needs matplotlib", "Install xferkit[plot].") from None


def draw(figures: Sequence[Figure], path: Path) -> None:
    """A bar ends at the median, and its whisker spans the quartiles. Call `check` first."""
    import matplotlib.figure

    # Two benchmarks may have a case of the same name, and each gets its own panel.
    cases = [list(bars) for _, bars in itertools.groupby(figures, lambda one: one.case)]
    heights = [0.24 * len(bars) for bars in cases]
    with matplotlib.rc_context(_STYLE):
        size = (7.5, sum(heights) + 0.6 * len(heights))
        sheet = matplotlib.figure.Figure(figsize=size, layout="constrained")
        panels = sheet.subplots(len(cases), squeeze=False, height_ratios=heights)[:, 0]
        for panel, bars in zip(panels, cases, strict=True):
            _draw_case(panel, bars)
        try:
            sheet.savefig(path, dpi=150, metadata=_UNDATED.get(path.suffix.lower()))
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}. Choose another.") from None


def _draw_case(panel: Any, bars: Sequence[Figure]) -> None:
    reach = 0.0
    for row, bar in enumerate(bars):
        low, middle, high = sorted(map(bar.measure, bar.quartiles))
        whisker = [[middle - low], [high - middle]]
        panel.barh(row, middle, 0.7, xerr=whisker, color=_OTHERS if row else _OURS, ecolor="#444")
        panel.annotate(str(bar), (high, row), (4, 0), textcoords="offset points", va="center")
        reach = max(reach, high)
    better = "longer is better" if bars[0].nbytes else "shorter is better"
    panel.set_title(f"{bars[0].case} ({better})", loc="left", fontsize=10)
    panel.set_yticks(range(len(bars)), [bar.contender for bar in bars])
    panel.set(xlim=(0, 1.18 * reach), ylim=(len(bars) - 0.5, -0.5), xticks=[])
    panel.tick_params(length=0)
    panel.spines[["top", "right", "bottom"]].set_visible(False)
