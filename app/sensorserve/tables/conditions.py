"""Parses a condition such as `TEY > 50 and Mode == "auto"`, and tests rows with it."""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Any

import polars as pl

from sensorserve.tables.errors import TableError
from sensorserve.tables.table import Table

MAX_CHARACTERS, MAX_DEPTH = 2000, 20
_COMPARISONS = {
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    **{"==": operator.eq, "=": operator.eq, "!=": operator.ne, "<>": operator.ne},
}
_TOKEN = re.compile(r"""`[^`]+`|"[^"]*"|'[^']*'|[<>=!]+|[^\s<>=!()`"']+|\S""")
_NUMBER = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)
_NAME = re.compile(r"""(?!(?i:and|or|not)$)[^<>=!()`"']+""")
_TRUTH = {"true": 1.0, "false": 0.0}  # As a file's TRUE and FALSE are read.


@dataclass(frozen=True)
class _Column:
    name: str


_Operand = _Column | float | str
_Test = Callable[[Table], pl.Expr]


class Condition:
    def __init__(self, text: str) -> None:
        if len(text) > MAX_CHARACTERS:
            raise TableError(f"--where is over the limit of {MAX_CHARACTERS:,} characters.")
        self.text, self.columns = text, list[str]()
        self._tokens = _TOKEN.findall(text)[::-1]
        self._test = self._either(0)
        if self._tokens:
            raise self._expected("`and`, `or` or the end")

    def holds(self, table: Table) -> pl.Series:
        """Returns the verdict on each row, with null where a missing value leaves it open."""
        return pl.select(self._test(table)).to_series()

    def _either(self, depth: int) -> _Test:
        return self._joined("or", operator.or_, lambda: self._both(depth))

    def _both(self, depth: int) -> _Test:
        return self._joined("and", operator.and_, lambda: self._one(depth))

    def _joined(self, word: str, join: Callable[..., Any], part: Callable[[], _Test]) -> _Test:
        parts = [part()]
        while self._take(word):
            parts.append(part())
        return lambda table: reduce(join, (each(table) for each in parts))

    def _one(self, depth: int) -> _Test:
        if depth > MAX_DEPTH:
            raise TableError(f"--where is nested deeper than the limit of {MAX_DEPTH}.")
        if self._take("not"):
            inner = self._one(depth + 1)
            return lambda table: ~inner(table)
        if self._take("("):
            inner = self._either(depth + 1)
            if not self._take(")"):
                raise self._expected("`)`")
            return inner
        operands, signs = [self._operand()], []
        while self._tokens and self._tokens[-1] in _COMPARISONS:
            signs.append(self._tokens.pop())
            operands.append(self._operand())
        if not signs:
            raise self._expected("one of < <= > >= == !=")
        links = list(zip(signs, pairwise(operands), strict=True))
        if not all(any(isinstance(each, _Column) for each in pair) for _, pair in links):
            raise TableError(
                f"--where {self.text!r} compares two constants. Put a column's name in `backticks`."
            )
        return lambda table: pl.all_horizontal(self._compare(table, s, *pair) for s, pair in links)

    def _operand(self) -> _Operand:
        if self._tokens and len(quoted := self._tokens[-1]) > 1 and quoted[0] in "`\"'":
            name = self._tokens.pop()[1:-1]
            if quoted[0] != "`":
                return str(name)
        else:
            words = []
            while self._tokens and _NAME.fullmatch(self._tokens[-1]):
                words.append(self._tokens.pop())
            if not (name := " ".join(words)):
                raise self._expected("a column, a number or quoted text")
            if _NUMBER.fullmatch(name) or name.lower() in _TRUTH:
                return _TRUTH[name.lower()] if name.isalpha() else float(name)
        self.columns.append(name)
        return _Column(name)

    def _compare(self, table: Table, sign: str, *operands: _Operand) -> pl.Expr:
        values = [self._values(table, each) for each in operands]
        texts = {each.dtype == pl.String for each in values}
        if len(texts) > 1 or (True in texts and sign not in ("=", "==", "!=", "<>")):
            raise TableError(
                f"--where {self.text!r} takes text for a number. Text can only be compared with "
                "quoted text, by == or !=."
            )
        for column, word in (values, values[::-1]):
            if word.name == "" and True in texts and word[0] not in column:
                found = ", ".join(
                    repr(each[:40]) for each in column.drop_nulls().unique().sort()[:8]
                )
                raise TableError(f"--where: {column.name!r} never is {word[0]!r}. It has {found}.")
        return pl.lit(_COMPARISONS[sign](*values))

    def _values(self, table: Table, operand: _Operand) -> pl.Series:
        if not isinstance(operand, _Column):
            return pl.Series([operand])
        field = table.find(operand.name)
        if field.kind == "time":
            raise TableError(f"--where cannot test the time {field.name!r}. Give --exclude-period.")
        if field.kind == "text" and not field.fault:
            return field.values.alias(field.name)
        return pl.Series(field.name, field.numbers(), nan_to_null=True)

    def _take(self, word: str) -> bool:
        return bool(self._tokens and self._tokens[-1].lower() == word and self._tokens.pop())

    def _expected(self, what: str) -> TableError:
        found = repr(self._tokens[-1][:40]) if self._tokens else "the end"
        return TableError(f"--where {self.text!r} has {found} where {what} should be.")
