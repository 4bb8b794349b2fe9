"""Colours that colour-blind readers can tell apart, and labels that show names as typed."""

from collections.abc import Collection, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, NullFormatter

from gmm_jax.data.output import printable

# Okabe and Ito's palette, then some of Tol's.
COLOURS = (
    "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9",
    "#332288", "#999933", "#882255", "#44aa99", "#555555",
)  # fmt: skip
BLUE, RED, GREEN, PINK, ORANGE = COLOURS[:5]
INK, GREY, PALE = "#222222", "#888888", "#dddddd"
DASHES = ("-", "--", "-.", ":")
MARKERS = "osD^vPX"


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def line(index: int) -> dict[str, Any]:
    """Dashes vary too, so that lines differ in black and white."""
    return {"color": colour(index), "linestyle": DASHES[index % len(DASHES)], "linewidth": 1.8}


def label(name: str, most: int) -> str:
    """A long name loses its middle, so that it leaves room for the plot."""
    text = printable(name)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def labels(names: Collection[str], most: int) -> list[str]:
    """Shortened only if they stay distinct."""
    short = [label(name, most) for name in names]
    return short if len(set(short)) == len(set(names)) else list(map(printable, names))


def dress(ax: Axes, x: str = "", y: str = "", grid: str | None = "both") -> Axes:
    ax.set_xlabel(label(x, 56), parse_math=False)
    ax.set_ylabel(label(y, 56), parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    if grid:
        ax.grid(axis=grid, color="#ececec", linewidth=0.8)  # type: ignore[arg-type]
    for axis in (ax.xaxis, ax.yaxis):
        if hasattr(formatter := axis.get_major_formatter(), "set_useOffset"):
            formatter.set_useOffset(False)
    return ax


def logarithmic(ax: Axes, which: str, base: int = 10) -> None:
    ax.set_xscale("log", base=base) if which == "x" else ax.set_yscale("log", base=base)
    axis = ax.xaxis if which == "x" else ax.yaxis
    axis.set_major_formatter(FuncFormatter(lambda v, _: f"{v:g}".replace("e-0", "e−")))
    axis.set_minor_formatter(NullFormatter())


def span_at_least(ax: Axes, height: float) -> None:
    """So that rounding is not drawn as a difference."""
    low, high = ax.get_ylim()
    if (short := height - (high - low)) > 0:
        ax.set_ylim(low - short / 2, high + short / 2)


def legend(ax: Axes, entries: dict[str, Any], above: bool = False, **options: Any) -> None:
    if above:
        # Names of rows will take their room from the axes, once the figure is laid out.
        names = max((len(text.get_text()) for text in ax.get_yticklabels()), default=0)
        inches = ax.bbox.width / ax.figure.dpi - max(names - 8, 0) / 15
        options |= {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderaxespad": 0}
        options |= {"ncols": max(int(inches / 1.15), 1)}
        options |= {"columnspacing": 1, "handlelength": 1, "handletextpad": 0.4}
    if entries:
        shown = labels(entries, 32)
        box = ax.legend(list(entries.values()), shown, frameon=False, fontsize="small", **options)
        for text in box.get_texts():
            text.set_parse_math(False)


def name_rows(ax: Axes, names: Sequence[str]) -> None:
    """Label rows 0, 1, … from the top."""
    ax.set_yticks(range(len(names)), labels(names, 44), parse_math=False)
    ax.set_ylim(max(len(names), 1) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)


def one_of(name: str, value: Any, *choices: str) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(choices)}, not {value!r}")
