"""Finds the line of the user's own code behind a traced call or an error, for messages."""

import linecache
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)(?:\n(?![ \t]*File ")(.*))?')
# A .pt2 file holds the paths of the machine that exported it, so these are known by their names.
_LIBRARY = re.compile(
    r"-packages[/\\](?:torch|sympy|numpy|einops)[/\\]|^torch[/\\]|^<(?:eval_with_key|frozen)"
)
_OURS_AND_TORCH = Path(__file__).parents[1], Path(torch.__file__).parent
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_MAX_SOURCE = 120


class Line(NamedTuple):
    """Is a line of the user's code that ran. Its `str` is an origin."""

    code: CodeType
    number: int

    def __str__(self) -> str:
        file = self.code.co_filename
        return _worded(file, self.number, self.code.co_name, linecache.getline(file, self.number))

    def as_stack_trace(self) -> str:
        """Returns the line in the form that an fx node's metadata has."""
        file, name = self.code.co_filename, self.code.co_name
        return (
            f'File "{file}", line {self.number}, in {name}\n{linecache.getline(file, self.number)}'
        )


def at(origin: str | Line | None) -> str:
    """Returns the words that place a cause in a message, with a leading space, or else nothing."""
    return f" (at {origin})" if origin else ""


def origin_of_call(meta: Mapping[str, Any]) -> str | None:
    """Returns the innermost line of the user's code in an fx node's metadata, or else its layer."""
    for file, *rest in reversed(_FRAME.findall(meta.get("stack_trace") or "")):
        if _is_users(file):
            return _worded(file, *rest)
    layers = [
        (path, kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}")
        for path, kind in (meta.get("nn_module_stack") or {}).values()
    ]
    # Our own wrappers are no part of the user's paths.
    layers = [
        (p, kind) for p, kind in layers if "." in kind and not kind.startswith("sensorserve.")
    ]
    if not layers:
        return None
    path, kind = layers[-1][0].removeprefix(layers[0][0]).lstrip("."), layers[-1][1]
    return f"{f'layer {path!r}' if path else 'the module'}, of class {kind.rpartition('.')[2]}"


def origin_of_error(error: BaseException) -> str | None:
    """Returns the innermost line of the user's code that was running when the error was raised."""
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        if _is_users(frame.f_code.co_filename):
            return str(Line(frame.f_code, number))
    return None


def calling_frame(outermost: FrameType) -> FrameType | None:
    """Returns the innermost running frame of the user's code that `outermost` has called."""
    frame = sys._getframe(1)
    while frame is not outermost and frame.f_back:
        if _is_users(frame.f_code.co_filename):
            return frame
        frame = frame.f_back
    return None


@contextmanager
def recorded_lines() -> Iterator[list[tuple[Line, dict[str, Any]]]]:
    """Lists each line of the user's code that this thread runs in the block, with its globals."""
    lines = []

    def record(frame: FrameType, event: str, _: Any) -> Any:
        if event == "line":
            lines.append((Line(frame.f_code, frame.f_lineno), frame.f_globals))
        return record if _is_users(frame.f_code.co_filename) else None

    previous = sys.gettrace()
    sys.settrace(record)
    try:
        yield lines
    finally:
        sys.settrace(previous)


def _worded(file: str, number: int | str, function: str, source: str) -> str:
    quoted = f": `{source.strip()[:_MAX_SOURCE]}`" if source.strip() else ""
    return f"{file}:{number}, in {function}{quoted}"


@cache
def _is_users(file: str) -> bool:
    path = Path(file)
    if path.is_relative_to(_STANDARD_LIBRARY) and "-packages" not in file:
        return False
    return not (any(map(path.is_relative_to, _OURS_AND_TORCH)) or _LIBRARY.search(file))
