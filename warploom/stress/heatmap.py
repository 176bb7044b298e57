"""Draws errors as a heat map, one panel for each implementation."""

import io
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from warploom.store.files import write_atomically
from warploom.stress.extras import require

_DECADES = 2  # the colours span this many on each side of the budget
_CELL_INCHES = 0.38, 0.27
_LETTER_INCHES, _LONGEST_LABEL = 0.08, 80


class Cell(NamedTuple):
    error: float | None  # None if nothing was compared with float64
    failed: bool


Panel = dict[tuple[str, str], Cell]  # by row and column


def _check_format(path: Path) -> None:
    formats = require("matplotlib.backend_bases", "a heat map").FigureCanvasBase.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise ValueError(f"heatmap: {path} must end in an image format, such as .png, .svg or .pdf")


def rehearse(path: Path) -> None:
    """Some formats need another program, as .pgf needs TeX. That is better learnt before a long run."""
    _picture({"": {("row", "column"): Cell(0.01, False)}}, 0.01, "", path)


def draw(panels: dict[str, Panel], budget: float, title: str, path: Path) -> None:
    write_atomically(path, _picture(panels, budget, title, path))


def _picture(panels: dict[str, Panel], budget: float, title: str, path: Path) -> bytes:
    _check_format(path)
    from matplotlib import rc_context

    picture = io.BytesIO()
    with rc_context({"text.parse_math": False, "text.usetex": False}):  # a name is not a formula
        figure = _figure(panels, budget, title)
        try:
            figure.savefig(picture, format=path.suffix[1:].lower(), dpi=110)
        except (OSError, RuntimeError, ValueError) as error:
            raise ValueError(f"heatmap: {path} cannot be drawn: {error}") from error
    return picture.getvalue()


def _figure(panels: dict[str, Panel], budget: float, title: str) -> Any:
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure

    rows, columns = (
        list(dict.fromkeys(key[axis] for panel in panels.values() for key in panel)) for axis in (0, 1)
    )
    across = len(panels) if len(columns) <= 6 else 1
    down = len(panels) // across
    width, height = across * len(columns) * _CELL_INCHES[0], down * (len(rows) * _CELL_INCHES[1] + 0.4)
    labels = [row if len(row) <= _LONGEST_LABEL else f"...{row[3 - _LONGEST_LABEL :]}" for row in rows]
    margin = 3.2 + _LETTER_INCHES * max(max(map(len, labels)) - 24, 0)
    figure = Figure(figsize=(max(width + margin, 7), max(height + 1.4, 3)), layout="constrained")
    grid = figure.subplots(down, across, sharex=True, sharey=True, squeeze=False)
    low, high = 100 * budget / 10**_DECADES, 100 * budget * 10**_DECADES
    for axes, (name, panel) in zip(grid.flat, panels.items(), strict=True):
        values = np.full((len(rows), len(columns)), np.nan)
        for (row, column), cell in panel.items():
            y, x = rows.index(row), columns.index(column)
            if cell.error is not None:
                values[y, x] = min(max(100 * cell.error, low), high) if math.isfinite(cell.error) else high
            _label(axes, x, y, cell, dark=abs(math.log10(values[y, x] / (100 * budget))) > 0.6 * _DECADES)
        image = axes.imshow(values, cmap="RdBu_r", norm=LogNorm(low, high), aspect="auto")
        axes.set_title(name, fontsize=10)
        axes.set_xticks(range(len(columns)), [each.replace(" ", "\n") for each in columns], fontsize=8)
        axes.set_yticks(range(len(rows)), labels, fontsize=8)
    figure.colorbar(image, ax=grid, format="%g", label="error against float64, % (bold: failed)", aspect=40)
    figure.suptitle(title, fontsize=10)
    return figure


def cell_text(cell: Cell) -> str:
    """A percentage in at most four characters."""
    if cell.error is None:
        return "fail" if cell.failed else ""
    if not math.isfinite(value := 100 * cell.error):
        return "NaN"
    if value >= 1e4:
        return f"{value:.0e}".replace("e+0", "e").replace("e+", "e")
    return f"{value:.2f}" if value < 1 else f"{value:.1f}" if value < 10 else f"{value:.0f}"


def _label(axes: Any, x: int, y: int, cell: Cell, dark: bool) -> None:
    colour, weight = "white" if dark else "black", "bold" if cell.failed else "normal"
    axes.text(x, y, cell_text(cell), ha="center", va="center", fontsize=7, color=colour, weight=weight)
