"""Renders and writes the HTML reports. Users' text is escaped."""

import uuid
from pathlib import Path

import jinja2


def render(template: str, **values: object) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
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
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_text(report, "utf-8", errors="replace")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
