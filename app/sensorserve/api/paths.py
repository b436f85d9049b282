"""Tells a route's own path from the prefix that a proxy or a host application puts before it."""

from starlette.types import Scope


def without_prefix(path: str, prefix: str) -> str:
    return path[len(prefix) :] if prefix and f"{path}/".startswith(f"{prefix}/") else path


def route_path(scope: Scope) -> str:
    return without_prefix(scope["path"], scope.get("root_path", ""))
