"""Walks the tuples, dicts and dataclasses in which a module takes and gives its tensors."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

Path = tuple[Any, ...]  # The keys, positions and field names that lead to a leaf.


def children_of(value: Any) -> dict[Any, Any] | None:
    """Returns the items of a container by their keys, or None for anything else."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def leaves_of(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yields each value that is no container, with its path."""
    if (children := children_of(value)) is None:
        yield path, value
    for key, child in (children or {}).items():
        yield from leaves_of(child, (*path, key))


def position_of(value: Any, path: Path) -> int:
    """Returns a leaf's number among all the leaves."""
    return [its_path for its_path, _ in leaves_of(value)].index(path)


def value_at(value: Any, path: Path) -> Any:
    """Returns what the path leads to."""
    for key in path:
        value = (
            value[key] if isinstance(value, Mapping) or type(key) is int else getattr(value, key)
        )
    return value


def rebuilt(value: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """Returns the same structure, with change(path, leaf) for each leaf."""
    if (children := children_of(value)) is None:
        return change(path, value)
    items = {key: rebuilt(child, change, (*path, key)) for key, child in children.items()}
    if isinstance(value, Mapping):
        return items
    return type(value)(items.values()) if type(value) in (tuple, list) else type(value)(**items)
