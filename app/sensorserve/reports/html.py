"""Renders and writes the HTML reports. Users' text is escaped.

Makes the axes of the reports' charts, and turns them into images to embed.
"""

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
    loader = jinja2.FileSystemLoader(Path(__file__).parent / "templates")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["figure"] = _figure
    return environment.get_template(template).render(**values)


def _figure(value: float) -> str:
    """Writes 101,325.2 in full, since what matters may be in its last digits."""
    digits = 7 if abs(value) >= 10_000 else 5 if abs(value) >= 100 else 4
    return f"{value:,.{digits}g}" if not 1e7 <= abs(value) < 1e12 else f"{value:,.0f}"


def write_page(path: Path, report: str) -> None:
    """Writes the report atomically, so that it appears whole or not at all."""
    write_atomically(path, report.encode(errors="replace"))


def new_axes(x: str, y: str, width: float = 4.2) -> Axes:
    axes = Figure(figsize=(width, 3.4), layout="constrained").add_subplot(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    axes.ticklabel_format(useOffset=False, scilimits=(-5, 8))
    axes.locator_params(axis="x", nbins=int(width))
    return axes


def time_axes(dated: bool, y: str, width: float) -> Axes:
    axes = new_axes("Time" if dated else "Row", y, width)
    if dated:
        locator = AutoDateLocator(minticks=2, maxticks=int(width) + 2)
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    return axes


def data_url(axes: Axes) -> str:
    image = io.BytesIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(image, format="png", dpi=150, metadata={"Software": None})
    return f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
