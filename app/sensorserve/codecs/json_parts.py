"""Encodes JSON a part at a time, so that a large response is never whole in memory."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import orjson
from numpy.typing import NDArray

_VALUES_AT_ONCE = 16384
_OPTIONS = orjson.OPT_SERIALIZE_NUMPY  # It writes NaN as null.
_PLACEHOLDER = b"\0"  # JSON text never holds it unescaped.


def lazy_list(length: int, items: Callable[[slice], Any], values_per_item: int = 1) -> Any:
    """Returns a list for `dump`. If it is long, `items` is called later, for a slice at a time."""
    step = max(1, _VALUES_AT_ONCE // values_per_item)
    if length <= step:
        return items(slice(0, length))
    return (items(slice(first, first + step)) for first in range(0, length, step))


def array_list(array: NDArray[Any]) -> Any:
    """Returns a contiguous array as a list for `dump`."""
    if array.size <= _VALUES_AT_ONCE:
        return array
    return lazy_list(len(array), array.__getitem__, array[0].size)


def dump(document: object) -> Iterable[bytes]:
    """Returns the document's text in parts, which join to what one call of orjson would give."""
    lists = _DeferredLists()
    text = orjson.dumps(document, lists, _OPTIONS)
    return _splice(text.split(_PLACEHOLDER), lists) if lists else (text,)


class _DeferredLists(list[Iterator[Any]]):
    """Collects each lazy list and leaves a placeholder for it, as orjson's `default` hook."""

    def __call__(self, slices: Any) -> orjson.Fragment:
        if not isinstance(slices, Iterator):
            raise TypeError(type(slices))
        self.append(slices)
        return orjson.Fragment(_PLACEHOLDER)


def _splice(fragments: list[bytes], lists: list[Iterator[Any]]) -> Iterator[bytes]:
    for before, slices in zip(fragments, lists, strict=False):
        yield before + b"["
        separator = b""
        for items in slices:
            if len(items):
                yield separator + orjson.dumps(items, option=_OPTIONS)[1:-1]
                separator = b","
        yield b"]"
    yield fragments[-1]
