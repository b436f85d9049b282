"""Provides what the HTML reports share: templates, chart axes and embedded images."""

import base64
import io
from pathlib import Path

import jinja2
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from sensorserve.common.files import write_atomically

BLUE, PALE, GREY = "#1f63b0", "#cfe0f4", "#555555"


def render(template: str, **values: object) -> str:
    """Fills in one of the templates. The values are escaped, since they hold users' text."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent / "templates")
    jinja = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    jinja.filters["figure"] = _format_number
    return jinja.get_template(template).render(**values)


def _format_number(value: float) -> str:
    """Gives large values more digits, since the last ones matter in, say, 101,325.2 Pa."""
    digits = 7 if abs(value) >= 10_000 else 5 if abs(value) >= 100 else 4
    return f"{value:,.{digits}g}" if not 1e7 <= abs(value) < 1e12 else f"{value:,.0f}"


def write_page(path: Path, report: str) -> None:
    """Writes the report atomically, so that it appears whole or not at all."""
    write_atomically(path, report.encode(errors="replace"))


def new_axes(x: str, y: str, width: float = 4.2) -> Axes:
    """Returns the axes of a new chart, with these labels and this width in inches."""
    axes = Figure(figsize=(width, 3.4), layout="constrained").add_subplot(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    axes.ticklabel_format(useOffset=False, scilimits=(-5, 8))
    axes.locator_params(axis="x", nbins=int(width))
    return axes


def time_axes(dated: bool, y: str, width: float) -> Axes:
    """Returns the axes of a new chart over time or, unless it is `dated`, over row numbers."""
    axes = new_axes("Time" if dated else "Row", y, width)
    if dated:
        locator = AutoDateLocator(minticks=2, maxticks=int(width) + 2)
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    return axes


def data_url(axes: Axes) -> str:
    """Returns the chart as a PNG image in a data URL, so that the page needs no other file."""
    image = io.BytesIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(image, format="png", dpi=150, metadata={"Software": None})
    return f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
