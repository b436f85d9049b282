"""Parses a condition on a row, such as `TEY > 50 and Mode == "auto"`."""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Any

from sensorserve.errors import SensorserveError

MAX_CHARACTERS, MAX_DEPTH = 2000, 20
COMPARISONS = {
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    **{"==": operator.eq, "=": operator.eq, "!=": operator.ne, "<>": operator.ne},
}
_TOKEN = re.compile(r"""`[^`]+`|"[^"]*"|'[^']*'|[<>=!]+|[^\s<>=!()`"']+|\S""")
_NUMBER = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)
_NAME = re.compile(r"""(?!(?i:and|or|not)$)[^<>=!()`"']+""")
_TRUTH = {"true": 1.0, "false": 0.0}  # As a file's TRUE and FALSE are read.


class ConditionError(SensorserveError):
    """A condition cannot be parsed, or does not fit the columns that it names."""


@dataclass(frozen=True)
class ColumnName:
    """An operand that stands for a column, as opposed to quoted text."""

    name: str


Operand = ColumnName | float | str
Compare = Callable[[str, Operand, Operand], Any]  # A sign and its operands -> each row's verdict.
_Test = Callable[[Compare], Any]


class Condition:
    """A parsed condition. `columns` has the names that it uses."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_CHARACTERS:
            raise ConditionError(f"A condition is over the limit of {MAX_CHARACTERS:,} characters.")
        self.text, self.columns = text, list[str]()
        self.comparisons: list[tuple[str, tuple[Operand, Operand]]] = []  # A sign, and its sides.
        self._tokens = _TOKEN.findall(text)[::-1]
        self._test = self._either(0)
        if self._tokens:
            raise self._expected("`and`, `or` or the end")

    def evaluate(self, compare: Compare) -> Any:
        """Combines the results of `compare`, which must support the operators &, | and ~."""
        return self._test(compare)

    def parts(self) -> list["Condition"]:
        """Returns the conditions that must each hold: those that an outermost `and` joins."""
        depth, outermost = 0, []
        for token in _TOKEN.finditer(self.text):
            depth -= token[0] == ")"
            outermost += [token] * (depth == 0)
            depth += token[0] == "("
        words = [token[0].lower() for token in outermost]
        if words == ["(", ")"]:
            return Condition(self.text.strip()[1:-1].strip()).parts()
        if "or" in words or "and" not in words:
            return [self]
        cuts = [at for token in outermost if token[0].lower() == "and" for at in token.span()]
        spans = zip([0, *cuts[1::2]], [*cuts[::2], None], strict=True)
        return [part for a, b in spans for part in Condition(self.text[a:b].strip()).parts()]

    def _either(self, depth: int) -> _Test:
        return self._joined("or", operator.or_, lambda: self._both(depth))

    def _both(self, depth: int) -> _Test:
        return self._joined("and", operator.and_, lambda: self._one(depth))

    def _joined(self, word: str, join: Callable[..., Any], part: Callable[[], _Test]) -> _Test:
        parts = [part()]
        while self._take(word):
            parts.append(part())
        return lambda compare: reduce(join, (each(compare) for each in parts))

    def _one(self, depth: int) -> _Test:
        if depth > MAX_DEPTH:
            raise ConditionError(f"A condition is nested deeper than the limit of {MAX_DEPTH}.")
        if self._take("not"):
            inner = self._one(depth + 1)
            return lambda compare: ~inner(compare)
        if self._take("("):
            inner = self._either(depth + 1)
            if not self._take(")"):
                raise self._expected("`)`")
            return inner
        operands, signs = [self._operand()], []
        while self._tokens and self._tokens[-1] in COMPARISONS:
            signs.append(self._tokens.pop())
            operands.append(self._operand())
        if not signs:
            raise self._expected("one of < <= > >= == !=")
        links = list(zip(signs, pairwise(operands), strict=True))
        if not all(any(isinstance(each, ColumnName) for each in pair) for _, pair in links):
            raise ConditionError(
                f"The condition {self.text!r} compares two constants. "
                "Put a column's name in `backticks`."
            )
        self.comparisons += links
        return lambda compare: reduce(operator.and_, (compare(s, *pair) for s, pair in links))

    def _operand(self) -> Operand:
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
        return ColumnName(name)

    def _take(self, word: str) -> bool:
        return bool(self._tokens and self._tokens[-1].lower() == word and self._tokens.pop())

    def _expected(self, what: str) -> ConditionError:
        found = repr(self._tokens[-1][:40]) if self._tokens else "the end"
        return ConditionError(f"The condition {self.text!r} has {found} where {what} should be.")
