"""Scores the predictions that were published against the lab's values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import numpy as np

from sensorserve.common.arrays import Float64Array
from sensorserve.common.units import same_unit
from sensorserve.evaluation.metrics import Score, score, t_critical_value
from sensorserve.feedback.journal import Verdicts, VersionHistory, facts_at
from sensorserve.feedback.observation import Observation, Value
from sensorserve.feedback.prediction_record import Record
from sensorserve.feedback.storage.predictions import PredictionStore

_Match = tuple[Observation, Record | str]  # With its record, or why it has none.


@dataclass(frozen=True)
class Pair:
    """A lab value, and what was being served for its sample."""

    time: datetime
    id: str
    measured: Value
    predicted: Value
    lower: float | None
    upper: float | None
    quality: str
    version: str | None

    @property
    def is_label(self) -> bool:
        """Whether both values are a category's text."""
        return isinstance(self.measured, str)


@dataclass(frozen=True)
class Omitted:
    """A lab value that was left out of the scores or of the correction, and why."""

    time: datetime
    id: str
    measured: Value
    version: str | None  # That published its record, or whose correction left it out.
    reason: str


@dataclass(frozen=True, kw_only=True)
class OutputReport(Score):
    """One output's error figures as published, with the pairs that they come from."""

    correlation: float | None = None
    relative_accuracy: float | None = None
    share_right: float | None = None  # For a category or a whole number.
    unit: str | None
    lab_values: int
    unmatched: int
    pairs: list[Pair]
    unscored: list[Omitted]  # The unmatched ones.
    refused: list[Omitted]  # By the correction, as are the next. They are scored like any other.
    set_aside: list[Omitted]


class Scorer:
    """Pairs one model's lab values with its prediction log."""

    def __init__(self, log: PredictionStore, model: str, versions: VersionHistory) -> None:
        self._log, self._model, self._versions = log, model, versions
        self._delays = {facts.lab_delay for history in versions.values() for _, facts in history}

    def published(
        self, sample: Observation, has_expired: Callable[[datetime], bool]
    ) -> Record | str:
        """Returns the record that was current for the sample, or else why there is none.

        It goes by the lab delay of the record's version or, if the journal lacks that, by the one
        stored with the sample. Of two records just after a change of version, it takes the later.
        """
        stored_delay, others = sample.recipe[0], 0
        for delay in sorted({stored_delay, *self._delays}):
            time = sample.time - timedelta(seconds=delay)
            for record in self._log.during(self._model, sample.asset, time, 0):
                facts = facts_at(self._versions, record.version, record.time)
                if delay == (facts.lab_delay if facts else stored_delay):
                    return record
                others += delay == stored_delay
        if others:
            return "The version that answered at its time had another lab delay."
        if has_expired(sample.time - timedelta(seconds=stored_delay)):
            return "Its record had expired when it arrived."
        return "There is no record for its time."

    def outputs(
        self, matches: Sequence[_Match], verdicts: Verdicts, answered: Sequence[str]
    ) -> dict[str, OutputReport]:
        """Returns a report on each output that these samples, oldest first, have a value for.

        It has the verdicts of the versions that `answered`, since no other's had any effect.
        """
        by_output: dict[str, list[_Match]] = {}
        for sample, record in matches:
            for output in sample.measured:
                by_output.setdefault(output, []).append((sample, record))
        return {k: self._report(k, by_output[k], verdicts, answered) for k in sorted(by_output)}

    def _report(
        self, output: str, matches: Sequence[_Match], verdicts: Verdicts, answered: Sequence[str]
    ) -> OutputReport:
        units = [(s.units.get(output), self._unit(record, output)) for s, record in matches]
        unit = next((name for both in reversed(units) for name in both if name), None)
        pairs, unscored, refused, set_aside = [], [], list[Omitted](), list[Omitted]()
        for (sample, record), both in zip(matches, units, strict=True):
            value = sample.time, sample.id, sample.measured[output]
            other = next((name for name in both if not same_unit(name, unit)), None)
            pair = _pair(sample, output, record)
            if other and isinstance(pair, Pair):
                pair = f"It or its prediction is in {other}, not {unit}."
            if isinstance(pair, Pair):
                pairs.append(pair)
            else:
                version = record.version if isinstance(record, Record) else None
                unscored.append(Omitted(*value, version, pair))
            by_version = verdicts.get((sample.number, output), {})
            for version in filter(by_version.__contains__, answered):
                is_refused, reason = by_version[version]
                (refused if is_refused else set_aside).append(Omitted(*value, version, reason))
        return OutputReport(
            **_figures(pairs),
            unit=unit,
            lab_values=len(matches),
            unmatched=len(unscored),
            pairs=pairs,
            unscored=unscored,
            refused=refused,
            set_aside=set_aside,
        )

    def _unit(self, record: Record | str, output: str) -> str | None:
        facts = isinstance(record, Record) and facts_at(self._versions, record.version, record.time)
        return facts.units.get(output) if facts else None


def _pair(sample: Observation, output: str, record: Record | str) -> Pair | str:
    """Returns the pair, or the reason why there is none."""
    if isinstance(record, str):
        return record
    if not record.running:
        return "The unit was stopped."
    if record.quality == "bad":
        return f"The prediction was bad. {record.reason or ''}".strip()
    if record.reason:
        return f"The prediction was not published. {record.reason}"
    measured, predicted = sample.measured[output], record.predictions.get(output)
    if predicted is None or isinstance(predicted, str) != isinstance(measured, str):
        return f"Version {record.version} gave no such value."
    if isinstance(predicted, int) and isinstance(measured, float) and measured.is_integer():
        measured = int(measured)
    interval = record.lower.get(output), record.upper.get(output)
    published = predicted, *interval, record.quality, record.version
    return Pair(sample.time, sample.id, measured, *published)


@np.errstate(all="ignore")
def _figures(pairs: Sequence[Pair]) -> dict[str, Any]:
    measured, predicted, lower, upper = numbers_of(pairs)
    errors, count = predicted - measured, len(measured)
    figures = dict(vars(score(errors, measured)))
    figures["rows"] += sum(pair.is_label for pair in pairs)
    if right := [p.measured == p.predicted for p in pairs if not isinstance(p.predicted, float)]:
        figures["share_right"] = sum(right) / len(right)
    if (has_interval := ~np.isnan(upper - lower)).any():
        inside = (lower <= measured) & (measured <= upper)  # The two sides may differ in width.
        figures["coverage"] = float(inside[has_interval].mean())
    if count > 2 and np.ptp(measured) and np.ptp(predicted):
        figures["correlation"] = float(np.corrcoef(measured, predicted)[0, 1])
    if count > 1:
        bound = abs(errors.mean()) + t_critical_value(count - 1) * errors.std(ddof=1) / count**0.5
        figures["relative_accuracy"] = float(bound / abs(measured.mean()))
    return {k: value for k, value in figures.items() if value is not None and np.isfinite(value)}


def numbers_of(pairs: Sequence[Pair]) -> Float64Array:
    """Returns the measured, predicted, lower and upper values of the pairs that are not labels."""
    rows = [(p.measured, p.predicted, p.lower, p.upper) for p in pairs if not p.is_label]
    return np.array(rows, float).reshape(-1, 4).T
