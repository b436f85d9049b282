"""Pairs true values with the rows that a model predicts them from, by the model's own recipe."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from sensorserve.common.arrays import Float64Array, Indices, Mask
from sensorserve.common.durations import format_duration
from sensorserve.common.runs import row_places, with_blank_rows
from sensorserve.evaluation.readings import has_slower_rows, input_readings, refuse_slower_rows
from sensorserve.inference.predictor import Predictor
from sensorserve.inference.result import NOT_RUNNING, InferenceResult
from sensorserve.inference.windows import Series
from sensorserve.model.card import ModelCard, averaged_window
from sensorserve.model.running import RunningCondition
from sensorserve.tables.errors import TableError
from sensorserve.tables.reshape.clocks import is_export_of_lab_values
from sensorserve.tables.reshape.concat import History
from sensorserve.tables.select.averages import Averages
from sensorserve.tables.select.filters import dated_timeline
from sensorserve.tables.select.lab_join import IN_A_GAP, latest_rows
from sensorserve.tables.table import rows_by_asset, steps_within_assets
from sensorserve.tables.time.periods import usual_period
from sensorserve.tables.time.timeline import exact_times
from sensorserve.tables.time.timestamps import Seconds

log = logging.getLogger(__name__)

_ALIGNED_HINT = "If each row's true values belong to its own readings, give --lab-delay 0m."


@dataclass(frozen=True)
class Overrides:
    """The seconds that --lab-delay and --average put in place of a model's own, if given."""

    lab_delay: float | None = None
    average: float | None = None

    def applied_to(self, card: ModelCard) -> tuple[float, float]:
        """Returns the lab's delay and the average with which this model is to be scored."""
        if self.average and card.network_window > 1:
            message = "A model that takes earlier rows cannot take averages."
            raise TableError(message, hint="Leave out --average.")
        delay = card.lab_delay if self.lab_delay is None else self.lab_delay
        return delay, card.average if self.average is None else self.average


OWN_RECIPE = Overrides()


@dataclass(frozen=True)
class ModelRows:
    """The rows that a model is to predict, by asset and time if it needs their order."""

    readings: Float64Array
    runs: list[slice]
    means: Float64Array | None = None  # What the network takes, if the rows are averaged already.
    blanks: int = 0  # How many of the rows stand for ones that the file lacks.

    @property
    def series(self) -> list[Series]:
        """Each run of consecutive rows, as a predictor takes it."""
        return [(None, self.readings[run]) for run in self.runs]

    def predicted_by(self, predictor: Predictor) -> InferenceResult:
        """Returns the model's own predictions, with no correction."""
        if self.means is None:
            return predictor.predict_series(self.series)
        result = replace(predictor.predict_fused(self.means), means=self.means)
        if predictor.running:
            result.mark_stopped(predictor.running.failed_inputs(self.readings))
        return result


@dataclass(frozen=True)
class Pairing:
    """Says which prediction the true values in each row of a history are compared with."""

    rows: ModelRows
    positions: Indices  # For each row of the history, that prediction's row, or -1 for none.
    own_positions: Indices  # What they would be with no delay. A backtest counts rows by these.
    delay_rows: int  # How many of the model's rows pass between a prediction and its sample.


def pair_rows(history: History, card: ModelCard, overrides: Overrides = OWN_RECIPE) -> Pairing:
    """Pairs each true value with the readings at its time less the lab's delay.

    That is the time of its sample if a lab's file was joined, at whatever delay, and else its
    row's. A sample's readings are averaged as in training. Otherwise a model that averages gets
    the rows as a series, as `predict` gives them to it.
    """
    delay, average = overrides.applied_to(card)
    is_joined = history.sampled is not None
    if not is_joined and is_export_of_lab_values(history.table):
        delay, average = overrides.lab_delay or 0, overrides.average or 0
    elif overrides.average is None:
        refuse_slower_rows(history, card)
    is_series = not is_joined and average == card.average and not has_slower_rows(history, card)
    if average and not is_series:
        history = _with_exact_dates(history)
    paired, moments = _earlier_rows(history, card, delay)
    if is_series or card.network_window > 1:
        numbered = replace(history, order=np.arange(history.table.rows))
        if card.window > 1:
            ordered, strides = numbered.with_strides(card.period, card.averaged_rows)
        else:
            ordered, strides = numbered.only_kept(), np.ones(history.kept.sum(), np.intp)
        readings, runs = with_blank_rows(input_readings(ordered.table, card), strides)
        rows, taken = ModelRows(readings, runs, blanks=len(readings) - len(strides)), ordered.order
        position = np.full(history.table.rows + 1, -1)  # The last is for a row with no pair.
        position[taken] = row_places(strides)
        positions = position[paired]
        own = positions if is_joined else position[:-1]
    else:
        readings, wanted = input_readings(history.table, card), np.flatnonzero(paired >= 0)
        means = readings[paired[wanted]]
        if average and len(wanted):
            averages = Averages(history, paired[wanted], moments[wanted], average)
            means, enough = _means(history, card, readings, paired[wanted], averages)
            means, wanted = means[enough], wanted[enough]
        taken, positions = paired[wanted], np.full(history.table.rows, -1)
        rows = ModelRows(readings[taken], [slice(0, len(taken))], means)
        positions[wanted] = np.arange(len(wanted))
        own = positions if is_joined else history.kept.cumsum() - 1
    return Pairing(rows, positions, own, _rows_within(history, taken, delay))


def stopped_rows(result: InferenceResult) -> Mask:
    """Returns which rows have no prediction because the unit was not running."""
    if result.input_flags is None:
        return np.zeros(len(result.quality), bool)
    return np.asarray((result.input_flags == NOT_RUNNING).any(axis=1))


def _with_exact_dates(history: History) -> History:
    timeline = dated_timeline(history.table, "Averaging the readings")
    timeline = timeline.with_times(*exact_times([timeline]))
    return replace(history, table=replace(history.table, timeline=timeline))


def _earlier_rows(history: History, card: ModelCard, delay: float) -> tuple[Indices, Seconds]:
    """Returns, for each row's true values, the kept row `delay` earlier or -1, and that moment."""
    table, timeline = history.table, history.table.timeline
    own = np.where(history.kept, np.arange(table.rows), -1)
    if history.sampled is None and not delay:
        return own, np.full(table.rows, np.nan) if history.seconds is None else history.seconds
    if timeline is None or not timeline.is_in_seconds:
        log.info("%s has no times, so each true value goes with its own row.", table.source)
        return own, np.full(table.rows, np.nan)
    (times,) = exact_times([timeline])
    period = replace(history, table=replace(table, timeline=timeline.with_times(times))).period or 1
    if history.sampled is None:
        period = min(period, card.period or period)
        if any((np.diff(times[rows]) < 0).any() for rows in rows_by_asset(table).values()):
            message = f"The clock in {table.source} restarts, so the lab's delay cannot be applied."
            raise TableError(message, hint=_ALIGNED_HINT)
    moments = (times if history.sampled is None else history.sampled) - delay
    latest, reasons = latest_rows(table, times, table, moments, period)
    found = reasons == ""
    if history.sampled is None and (reasons == IN_A_GAP).sum() > found.sum():
        raise TableError(
            f"The model predicts what the lab sees {format_duration(delay)} later, and most rows "
            f"of {table.source} have no readings from that much earlier.",
            hint=_ALIGNED_HINT,
        )
    return np.where(found & history.kept & history.kept[latest], latest, -1), moments


def _means(
    history: History, card: ModelCard, readings: Float64Array, rows: Indices, averages: Averages
) -> tuple[Float64Array, Mask]:
    """Returns the means up to these rows, and which have enough rows or are of a stopped unit."""
    readings, running = card.mark_missing(readings), np.ones(len(readings), bool)
    stopped = ~running
    if condition := RunningCondition.of(card):
        verdict = condition.test(readings)
        running, stopped = verdict.holds, verdict.fails
    means = readings[rows]
    for i, column in enumerate(card.inputs):
        if not (column.instant or column.is_discrete):
            means[:, i] = averages.of(np.where(running, readings[:, i], np.nan))
    return means, averages.has_enough_rows(history.period or 1, running) | stopped[rows]


def _rows_within(history: History, rows: Indices, delay: float) -> int:
    """Returns how many of these rows usually come within the delay, rounded up."""
    timeline = history.table.timeline
    if not delay or timeline is None or not timeline.is_in_seconds or len(rows) < 2:
        return 0
    times = np.full(history.table.rows, np.nan)
    times[rows] = exact_times([timeline])[0][rows]
    steps = steps_within_assets(history.table, times)
    return averaged_window(delay, usual_period(steps)) if steps.any() else 0
