"""Makes the axes of the reports' charts, and turns them into images to embed."""

import base64
import io

from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

BLUE, PALE, GREY = "#1f63b0", "#cfe0f4", "#555555"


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
