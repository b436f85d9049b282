"""Reads the rows' asset ids, and recognises a column that may hold such ids."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from sensorserve.client.errors import InvalidRequestError, SeveralAssetsError
from sensorserve.client.values import factorize
from sensorserve.common.arrays import Float64Array, Indices
from sensorserve.common.asset_names import (
    is_asset_name,
    is_id_name,
    may_name_reading,
    names_one_asset,
)
from sensorserve.common.runs import is_gap
from sensorserve.model.card import Column
from sensorserve.model.categories import label_text

# What the columns of one asset are called whose values repeat in blocks or in turn.
_CONDITION_NAME = re.compile(
    r"(?i)stat(?:e|us)|mode|qual|flag|label|class|target|alarm|alert|fault|fail|error|event|anomal"
    r"|phase|stage|regime|condition|weather|season|recipe|grade|product|source|split|message|reason"
    r"|heartbeat|watchdog|toggle|dayof|(?<![a-z])(?:hr|min|sec|ms)(?![a-z])"
    r"|(?<![a-z])(?:y|rul|cycles?|step|dow|year|quarter|month|week|(?:week)?day|hour|minute|second)"
    r"(?![a-z])"
)
_CONDITION = re.compile(
    r"(?i)on|off|ok|true|false|yes|no|good|bad|run(?:ning)?|stop(?:ped)?|idle|open|closed|auto"
    r"|manual|normal|alarm|fault|high|low"
)
_LOOKS_LIKE_ID = re.compile(r"[A-Z]|[^\W\d].*\d")


class Ids:
    """Each row's id, as an index into `texts`. A null or an empty id has the index -1."""

    def __init__(self, codes: Indices, texts: list[str], *, is_text: bool = True) -> None:
        self.codes, self.texts, self.is_text = codes, texts, is_text

    @staticmethod
    def of(values: Any) -> "Ids":
        """Reads a column or a sequence. As with labels, 3, 3.0 and "3" are one id."""
        try:
            codes, distinct = factorize(values)
        except TypeError:
            raise InvalidRequestError("An asset's id must be text or a whole number.") from None
        indices: dict[str, int] = {}
        texts = map(label_text, distinct)
        merged = [indices.setdefault(text, len(indices)) if text else -1 for text in texts]
        is_text = any(isinstance(value, str | bytes) for value in distinct)
        return Ids(np.array([*merged, -1], np.intp)[codes], [*indices], is_text=is_text)

    @staticmethod
    def of_any(values: Any) -> "Ids":
        """Reads a column that need not hold ids. One of lists or the like has none."""
        try:
            return Ids.of(values)
        except InvalidRequestError:
            return Ids(np.full(len(values), -1), [])

    def names(self, rows: Indices | slice = slice(None)) -> list[str | None]:
        """Returns the ids of these rows."""
        return [*np.array([*self.texts, None], object)[self.codes[rows]]]

    def codes_among(self, other: "Ids") -> Indices:
        """Returns each row's index into the other's texts, or -1 if its id is not there."""
        indices = {text: i for i, text in enumerate(other.texts)}
        return np.array([*(indices.get(text, -1) for text in self.texts), -1], np.intp)[self.codes]

    def refuse_nulls(self, place: str) -> None:
        """Raises InvalidRequestError if a row has no id."""
        if (nulls := self.codes < 0).any():
            raise InvalidRequestError(
                f"{place} is null or empty in row {nulls.argmax()}. Every row needs its asset."
            )

    @cached_property
    def is_stacked(self) -> bool:
        """Whether each id has one block of rows."""
        return self._repeats and np.count_nonzero(np.diff(self.codes)) == len(self.texts) - 1

    @cached_property
    def takes_turns(self) -> bool:
        """Whether the ids come round in a fixed order."""
        codes, count = self.codes, len(self.texts)
        if not self._repeats or np.mean(np.diff(codes) != 0) < 0.5:
            return False
        return bool(np.mean(codes[count:] == codes[:-count]) >= 0.9)

    @property
    def has_fractions(self) -> bool:
        """Whether the ids are numbers, and not all whole."""
        return not self.is_text and any("." in text for text in self.texts)

    @property
    def is_numbered(self) -> bool:
        """Whether the ids are 1, 2, 3 and so on, in any order."""
        return {*self.texts} == {*map(str, range(1, len(self.texts) + 1))}

    @property
    def _repeats(self) -> bool:
        return len(self.texts) < len(self.codes) and bool((self.codes >= 0).all())


def is_condition_name(name: str) -> bool:
    """Returns whether a column is named as a status, a target or a part of the time is."""
    return bool(_CONDITION_NAME.search(name)) and not is_asset_name(name)


def names_assets(
    name: str, ids: Ids, as_input: Column | None, has_own_times: Callable[[], bool]
) -> bool:
    """Returns whether a column has an asset's name and several ids, which are no row numbers.

    `has_own_times` says whether each row has a time that no other has.
    """
    if not is_asset_name(name) or len(ids.texts) < 2 or _are_conditions(ids):
        return False
    repeats = 2 * len(ids.texts) <= len(ids.codes)
    if ids.has_fractions:
        is_id = ids.is_stacked or (ids.takes_turns and not may_name_reading(name))
        return repeats and is_id and not (as_input and not as_input.is_discrete)
    if not ids.is_text and may_name_reading(name) and has_own_times():
        is_state = {*ids.texts} == {"0", "1"}
        if not ids.takes_turns and (is_state or not (ids.is_stacked or ids.is_numbered)):
            return False
    if as_input and not as_input.is_discrete:  # It may be a sensor that reads whole numbers.
        return repeats and (ids.is_stacked or ids.takes_turns)
    return not is_id_name(name) or len(ids.texts) < 0.9 * len(ids.codes)


def contradicts(ids: Ids, asset: str, *, any_form: bool = False) -> bool:
    """Returns whether the rows' one id differs from the asset's name only in a number or a letter.

    kiln-8 contradicts kiln-7, while 7 may be another way to write it. With `any_form`, so does
    every id that neither holds the name nor is a part of it.
    """
    if len(ids.texts) != 1:
        return False
    own, given = _id_parts(ids.texts[0]), _id_parts(asset)
    if {*own} <= {*given} or {*given} <= {*own}:
        return False
    own_form, given_form = (
        [part.isdecimal() or (len(part) > 1 and part) for part in parts] for parts in (own, given)
    )
    return any_form or own_form == given_form


def is_other_asset(name: str, ids: Ids, asset: str) -> bool:
    """Returns whether a column plainly says that the rows are another asset's."""
    is_reading = may_name_reading(name) and not ids.is_text
    if is_reading or not names_one_asset(name):
        return False
    return contradicts(ids, asset, any_form=ids.is_text and name.lower() == "asset")


def divides_clock(ids: Ids, clock: Float64Array) -> bool:
    """Returns whether times repeat among the rows, while each id has regular times of its own."""
    count = len(ids.texts)
    repeats = np.count_nonzero(np.diff(np.sort(clock)) == 0)
    if not 2 <= count <= repeats or _are_conditions(ids):
        return False
    order = np.lexsort((clock, ids.codes))
    steps = np.diff(clock[order])[np.diff(ids.codes[order]) == 0]
    if np.count_nonzero(steps == 0) > repeats / 10 or len(steps := steps[steps > 0]) < count:
        return False
    return bool(np.mean(is_gap(steps, np.quantile(steps, 0.2, method="lower"))) <= 0.2)


def has_fleet_layout(ids: Ids, as_input: Column | None, *, is_timed: bool) -> bool:
    """Returns whether a column's values repeat as a fleet's ids do, whatever it is called.

    A sensor or an input may rest at one value after another, and distinct times show one series.
    For those, only values that take turns are suspect.
    """
    if not 2 <= len(ids.texts) < len(ids.codes) or _are_conditions(ids):
        return False
    repeats = 2 * len(ids.texts) <= len(ids.codes)
    if as_input and not (ids.is_text or as_input.labels):
        return False
    if is_timed or as_input:
        return repeats and ids.takes_turns
    if not ids.is_text:
        return repeats and (ids.takes_turns or (ids.is_stacked and ids.is_numbered))
    if np.mean(ids.codes < 0) > 0.1:  # A remark is mostly empty.
        return False
    if all(map(_LOOKS_LIKE_ID.fullmatch, ids.texts)):
        return True
    return repeats and (ids.is_stacked or bool(np.mean(np.diff(ids.codes) != 0) >= 0.9))


def several_assets(argument: str, name: Any, ids: Ids) -> SeveralAssetsError:
    """Returns the error for rows that may be those of several assets."""
    examples = ", ".join(repr(text[:40]) for text in ids.texts[:3])
    evidence = f"{name!r} has the values {examples}{', …' * (len(ids.texts) > 3)}"
    return SeveralAssetsError(argument, evidence, name)


def _id_parts(text: str) -> list[str]:
    """Returns an id's words and numbers, without case, punctuation or leading zeros."""
    return [part.lstrip("0") or "0" for part in re.findall(r"\d+|[^\W\d_]+", text.casefold())]


def _are_conditions(ids: Ids) -> bool:
    return any(_CONDITION.fullmatch(text) for text in ids.texts[:20])
