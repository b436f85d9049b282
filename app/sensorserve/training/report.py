"""Writes the training report, a self-contained HTML file."""

import uuid
from collections.abc import Sequence
from pathlib import Path

import jinja2

from sensorserve.training.charts import charts
from sensorserve.training.measure import later_coverage
from sensorserve.training.train import Outcome
from sensorserve.training.verdict import warnings


def render_report(name: str, outcome: Outcome, notes: Sequence[str]) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["figure"] = "{:.4g}".format
    template = environment.from_string(Path(__file__).with_suffix(".html").read_text("utf-8"))
    return template.render(
        name=name,
        outcome=outcome,
        card=outcome.model.card,
        accuracy=outcome.accuracy,
        notes=notes,
        warnings=warnings(outcome),
        charts=[charts(outcome, i) for i in range(len(outcome.data.outputs))],
        coverage=[later_coverage(residuals) for residuals in outcome.residuals.T],
    )


def write_report(path: Path, report: str) -> None:
    """Writes the report atomically, so that it appears whole or not at all."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_text(report, "utf-8", errors="replace")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
