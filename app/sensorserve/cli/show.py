"""Prints tables and messages. Users' text is never treated as markup or terminal control codes."""

import re
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table


def printable(text: str) -> str:
    """Replaces control characters."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


def format_number(value: float | None) -> str:
    """Formats a number to about four significant digits, and None as nothing."""
    return "" if value is None else f"{value:.6g}" if abs(value) >= 1000 else f"{value:.4g}"


def format_share(value: float | None) -> str:
    """Formats a share as a percentage, and None as nothing."""
    return "" if value is None else f"{value:.1%}"


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], left: Sequence[int]) -> None:
    """Prints a table, with the columns whose indices are in `left` aligned left, the rest right."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 400
    columns = [
        Column(printable(header), justify="left" if i in left else "right", overflow="fold")
        for i, header in enumerate(headers)
    ]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(printable, row))
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
