"""Finds a tag's values, times and qualities in a JSON message, by JMESPath."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import jmespath
from jmespath.exceptions import JMESPathError
from jmespath.functions import Functions
from jmespath.visitor import TreeInterpreter

_Node = Any  # Of jmespath's syntax tree: a dict of "type", "children" and "value".

_FIRST_MATCH = re.compile(r"\s*\|\s*\[\s*0\s*\]\s*$")
_MEMBER_THEN_KEY = re.compile(r"(.*\[\?.*\])(\s*\|\s*\[(?:0|-1)\])(\.\w+)")
_KEPWARE = re.compile(r"(.*\[\?.*\]\.)v(\s*\|\s*\[-?\d+\])?")
_BY_POSITION = re.compile(r"([\w.]*\[(?:-?\d+|\*|)\]\.)v")
# Without a path of its own, a time or a quality is taken from beside a value with a usual name.
_USUAL_NAMES = {
    _KEPWARE: (["t"], ["q"]),
    re.compile(r"(.*\.|)value(\s*\|\s*\[-?\d+\])?"): (["time", "timestamp"], ["quality"]),
}


class _Null(float):
    """A message's null. JMESPath gives None both for null and for nothing, and drops it from lists.

    This is NaN, which is a bad reading. It still equals null in an expression, and is false there,
    as whatever equals the empty list is.
    """

    __hash__ = float.__hash__

    def __eq__(self, other: object) -> bool:
        return other is None or other is self or other == []

    def __bool__(self) -> bool:
        return False


_NULL = _Null(math.nan)


class Document(TreeInterpreter):
    """A parsed message. A list that is filtered by an id is indexed once, for all of its tags."""

    def __init__(self, payload: bytes) -> None:
        super().__init__()
        self.texts: set[str] = set()  # Every string among its values.
        self._root = self._marked(json.loads(payload))
        self._indexes: dict[tuple[int, str], tuple[object, dict[str, list[object]]]] = {}

    def _marked(self, value: object) -> object:
        if isinstance(value, dict):
            return {key: self._marked(member) for key, member in value.items()}
        if isinstance(value, list):
            return [self._marked(member) for member in value]
        if isinstance(value, str):
            self.texts.add(value)
        return _NULL if value is None else value

    def find(self, path: _Node) -> Any:
        """Returns what the path finds, or None. It raises ValueError if a function does not fit."""
        try:
            # Else `POWER == 'ON'` would be false, and a sum 0, in a message without their subject.
            for operand in _operands(path):
                if (found := self.find(operand)) is _NULL:
                    return _NULL
                if found in (None, []):
                    return None
            return self.visit(path, self._root)
        except (JMESPathError, TypeError):
            raise ValueError("a function or a comparison in its path does not fit it") from None

    def visit_filter_projection(self, node: _Node, value: object) -> Any:
        """Filters only the members that have the id which the condition asks for."""
        source, projection, condition = node["children"]
        if (wanted := _wanted_id(condition)) and isinstance(
            rows := self.visit(source, value), list
        ):
            field, text = wanted
            if (key := (id(rows), field)) not in self._indexes:
                index: dict[str, list[object]] = defaultdict(list)
                for row in rows:
                    if isinstance(row, dict) and isinstance(row.get(field), str):
                        index[row[field]].append(row)
                self._indexes[key] = rows, index  # With the list, so that its id is not reused.
            source = {"type": "literal", "value": self._indexes[key][1].get(text, [])}
        node = node | {"children": [source, projection, condition]}
        return super().visit_filter_projection(node, value)


class JsonPaths:
    """The compiled paths of one tag. A bad expression raises ValueError."""

    def __init__(self, value: str, time: str | None, quality: str | None) -> None:
        value, time, quality = (
            _key_first(value),
            time and _key_first(time),
            quality and _key_first(quality),
        )
        position = _BY_POSITION.fullmatch(value)
        self._id_at_position = _compile("value", f"{position[1]}id")[0] if position else None
        self._value, self._takes_first = _compile("value", value)
        self._has_filter = any(n["type"] == "filter_projection" for n in _nodes(self._value))
        self.id = _filtered_id(self._value)  # A message without this text lacks the tag.
        loose = None if self.id else _KEPWARE.fullmatch(value)
        self._ids = _compile("value", f"{loose[1]}id")[0] if loose else None
        self._seen_ids: set[str] = set()  # What a filter such as contains(id, …) has matched.
        usual: list[list[str]] = [[], []]
        for pattern, names in _USUAL_NAMES.items():
            if match := pattern.fullmatch(value):
                usual = [[f"{match[1]}{name}{match[2] or ''}" for name in side] for side in names]
        self._others = [
            (key, given is not None, [_compile(key, p)[0] for p in ([given] if given else paths)])
            for key, given, paths in zip(("time", "quality"), (time, quality), usual, strict=True)
        ]
        for key, _, paths in self._others:
            for path in paths:  # Another tag's value may be this one's quality, but not its `q`.
                is_other = self.id and (other := _filtered_id(path)) not in (None, self.id)
                if is_other and path["children"][1] != self._value["children"][1]:
                    raise ValueError(f"`value` is that of {self.id!r}, but `{key}` of {other!r}")

    def samples(self, document: Document) -> list[tuple[object, object, object]]:
        """Returns each value with its time and quality. It raises ValueError if they do not fit."""
        if (found := document.find(self._value)) is None:
            return []
        if not (values := found if isinstance(found, list) else [found]):
            return []
        if self._id_at_position and document.find(self._id_at_position) not in (None, []):
            raise ValueError("its place in the list may change. Pick it by its id: [?id=='NAME'].v")
        if (
            self._ids
            and len(self._seen_ids) < 2
            and isinstance(ids := document.find(self._ids), list)
        ):
            self._seen_ids.update(map(repr, ids))
        if len(self._seen_ids) > 1:
            raise ValueError("its filter matches several ids. Pick it by its id: [?id=='NAME'].v")
        times, qualities = (self._beside(document, len(values), *other) for other in self._others)
        if len(values) > 1 and len(set(map(repr, times))) == 1:
            if not self._has_filter:
                raise ValueError("its `value` path finds a list. Pick one member, as with [0]")
            if self._takes_first and len(set(map(repr, values))) > 1:
                raise ValueError(
                    "its `value` path matches several values with one time. Remove `| [0]` if they "
                    "are readings in order, or else narrow the filter"
                )
        return list(zip(values, times, qualities, strict=True))

    def _beside(
        self, document: Document, count: int, key: str, is_required: bool, paths: list[_Node]
    ) -> list[object]:
        """Returns a time or a quality for each of `count` values."""
        for path in paths:
            if (found := document.find(path)) is _NULL or found not in (None, []):
                if not isinstance(found, list):
                    return [found] * count
                if len(found) != count:
                    raise ValueError(f"its `value` and `{key}` paths find lists of unequal length")
                return found
        if is_required:
            raise ValueError(f"its `{key}` path finds nothing beside the value")
        return [None] * count


def _key_first(expression: str) -> str:
    """Rewrites `list[?…] | [0].v` as `list[?…].v | [0]`, which the other patterns expect."""
    match = _MEMBER_THEN_KEY.fullmatch(expression := expression.strip())
    return match[1] + match[3] + match[2] if match else expression


def _compile(key: str, expression: str) -> tuple[_Node, bool]:
    """Returns the syntax tree, and whether `| [0]` was cut from a filter's end.

    That is the usual way to unwrap a single match, but it would drop a tag's later readings.
    """
    try:
        tree: _Node = jmespath.compile(expression).parsed
        nodes = list(_nodes(tree))
    except (JMESPathError, RecursionError) as error:
        raise ValueError(
            f"`{key}` is not valid JMESPath. A key with a space, a dot or a hyphen needs double "
            f"quotes. {error}"
        ) from None
    if (
        any(
            node["type"] == "subexpression" and node["children"][0]["type"] == "literal"
            for node in nodes
        )
        or tree["type"] == "literal"
    ):
        raise ValueError(f"`{key}` is a constant. A key takes double quotes, and not single ones")
    for node in nodes:
        kinds = [child["type"] for child in node["children"] if isinstance(child, dict)]
        if node["type"] == "function_expression":
            if not (function := Functions.FUNCTION_TABLE.get(node["value"])):
                raise ValueError(f"`{key}` calls {node['value']}(), which JMESPath lacks")
            takes = function["signature"]
            if len(kinds) < len(takes) or (len(kinds) > len(takes) and "variadic" not in takes[-1]):
                raise ValueError(f"`{key}` gives {node['value']}() the wrong number of arguments")
        elif node["type"] == "comparator" and node["value"] == "eq" and kinds == ["field"] * 2:
            text = node["children"][1]["value"]
            raise ValueError(f"`{key}` compares two keys. Text needs single quotes: '{text}'")
    is_filter = tree["type"] == "pipe" and tree["children"][0]["type"] == "filter_projection"
    if is_filter and _FIRST_MATCH.search(expression):
        return tree["children"][0], True
    return tree, False


def _operands(node: _Node) -> list[_Node]:
    """Returns the parts of a message that a calculation needs. A test for null needs none."""
    kinds = "comparator", "not_expression", "and_expression", "function_expression"
    if node["type"] not in kinds or node.get("value") == "not_null":
        return []
    if any(child["type"] == "literal" and child["value"] is None for child in node["children"]):
        return []
    return [child for child in node["children"] if child["type"] not in ("literal", "expref")]


def _nodes(tree: _Node) -> Iterator[_Node]:
    yield tree
    for child in tree["children"]:
        if isinstance(child, dict):
            yield from _nodes(child)


def _filtered_id(tree: _Node) -> str | None:
    """Returns the text of a path like values[?id=='O2'].v."""
    wanted = _wanted_id(tree["children"][2]) if tree["type"] == "filter_projection" else None
    return wanted[1] if wanted else None


def _wanted_id(condition: _Node) -> tuple[str, str] | None:
    """Returns the key and the text of a condition that starts like id == 'O2'."""
    match condition:
        case {"type": "and_expression", "children": [first, _]}:
            return _wanted_id(first)
        case {
            "type": "comparator",
            "value": "eq",
            "children": [
                {"type": "field", "value": field},
                {"type": "literal", "value": str(text)},
            ],
        }:
            return field, text
    return None
