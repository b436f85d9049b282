"""Finds the line of the user's own code behind a traced call or an error, for messages."""

import re
import sysconfig
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)\n[ \t]*(?!File ")(.*)')
# A .pt2 file holds the paths of the machine that exported it, so torch is known by its layout.
_NOT_THE_USERS = re.compile(
    r"(?:^|[/\\])(?:(?:site|dist)-packages[/\\](?:sympy|numpy|einops)|torch(?=[/\\](?:__init__\.py"
    r"|_\w+|nn|fx|export|utils|functional\.py|overrides\.py|autograd|amp|jit|compiler|library\.py)"
    r"))[/\\]|^<(?:eval_with_key|frozen)"
)
_PACKAGE, _STANDARD_LIBRARY = Path(__file__).parents[1], Path(sysconfig.get_path("stdlib"))
_MAX_SOURCE = 120


def at(origin: str | None) -> str:
    """Returns the words that place a cause in a message, with a leading space, or else nothing."""
    return f" (at {origin})" if origin else ""


def origin_of_call(meta: Mapping[str, Any]) -> str | None:
    """Returns the innermost line of the user's code in an fx node's metadata, or else its layer."""
    frames = _FRAME.findall(meta.get("stack_trace") or "")
    if line := _innermost(frames):
        return line
    for path, kind in reversed((meta.get("nn_module_stack") or {}).values()):
        name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
        if not name.startswith("sensorserve."):
            return f"{f'the layer {path}' if path else 'the module'}, a {name.rpartition('.')[2]}"
    return None


def origin_of_error(error: BaseException) -> str | None:
    """Returns the innermost line of the user's code that was running when the error was raised."""
    return origin_of_stack(traceback.extract_tb(error.__traceback__))


def origin_of_stack(stack: Iterable[traceback.FrameSummary]) -> str | None:
    """Returns the innermost line of the user's code among frames, which start at the outermost."""
    return _innermost([(f.filename, f.lineno, f.name, f.line or "") for f in stack])


def _innermost(frames: list[tuple[str, Any, str, str]]) -> str | None:
    for file, line, function, source in reversed(frames):
        if _is_users(file):
            quoted = f": `{source.strip()[:_MAX_SOURCE]}`" if source.strip() else ""
            return f"{file}:{line}, in {function}{quoted}"
    return None


def _is_users(file: str) -> bool:
    path = Path(file)
    standard = path.is_relative_to(_STANDARD_LIBRARY) and "-packages" not in file
    return not (standard or path.is_relative_to(_PACKAGE) or _NOT_THE_USERS.search(file))
