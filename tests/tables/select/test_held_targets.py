"""A target's held, interpolated and stuck values are left out, and its real plateaus are not."""

import json

import numpy as np
import pandas as pd
import pytest

from sensorserve.errors import SensorserveError
from tests.support.commands import command
from tests.support.reactor import (
    NOISE_ERROR,
    linear_error,
    planted,
    reactor,
    refusal,
    rows_to_fit,
    saved,
)

CLEAN = reactor()
T = np.arange(len(CLEAN))
FULL = pytest.mark.full


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def words_for(frame, layout="wide"):
    return f"{saved(frame.round(3), 'data.csv', layout)} --target Purity"


def sampled(rows, frame=CLEAN):
    return frame.Purity.iloc[rows].reindex(frame.index)


HELD = CLEAN.assign(Purity=sampled(slice(0, None, 20)).ffill())
IRREGULAR = np.cumsum(np.random.default_rng(0).integers(5, 35, 90))


@pytest.mark.parametrize(
    ("purity", "rows"),
    [
        pytest.param(HELD.Purity, 99, id="held"),
        pytest.param(HELD.Purity.round(1), 97, id="held and rounded", marks=FULL),
        pytest.param(sampled(IRREGULAR).ffill(), 89, id="at odd times", marks=FULL),
        pytest.param(sampled(slice(0, None, 3)).ffill(), 666, id="an analyser", marks=FULL),
        pytest.param(sampled(slice(0, None, 20)).interpolate(), 99, id="interpolated"),
        pytest.param(sampled(slice(0, 1500)).ffill(), 1500, id="stuck"),
    ],
)
def test_only_the_measured_values_are_fitted(purity, rows):
    data = rows_to_fit(words := words_for(CLEAN.assign(Purity=purity)))
    assert rows - 6 <= len(data.truth) <= rows + 2
    assert linear_error(data) < 1.2 * NOISE_ERROR
    assert len(rows_to_fit(f"{words} --keep-held").truth) == purity.count()


@FULL
def test_the_first_row_of_an_asset_or_after_a_filter_is_no_new_result():
    frame = pd.concat([HELD[10:].assign(Unit="A"), HELD[15:].assign(Unit="B")])
    flags = "--asset-column Unit --where 'Temp > 199'"
    data = rows_to_fit(f"{words_for(frame)} {flags}")
    assert len(data.truth) == 2 * (CLEAN.Temp[20::20] > 199).sum()


@FULL
def test_a_held_result_that_came_late_takes_a_delay_with_the_file_as_its_own_lab_file():
    words = words_for(HELD.assign(Purity=HELD.Purity.shift(10)))
    data = rows_to_fit(f"{words} --lab data.csv --lab-delay 10m")
    assert (len(data.truth), linear_error(data) < 1.2 * NOISE_ERROR) == (99, True)


def test_too_few_results_are_refused():
    words = words_for(CLEAN.assign(Purity=sampled(slice(0, None, 150)).ffill()))
    with pytest.raises(SensorserveError, match="leaves 13 results") as raised:
        rows_to_fit(words)
    assert len(rows_to_fit(f"{words} {raised.value.hint.split()[-1][:-1]}").truth) == 2000


def test_the_ends_of_a_stops_ramps_go_with_its_held_target():
    load = np.clip(np.maximum(900 - T, T - 1100) / 150, 0, 1)
    frame = planted(CLEAN, slice(750, 1250), Purity=CLEAN.Purity.iloc[749])
    words = words_for(frame.assign(Feed=CLEAN.Feed * load))
    words += f" {refusal(words)[1]}"
    assert len(rows_to_fit(f"{words} --keep-held").truth) > 1510
    assert len(rows_to_fit(words).truth) == 1500


def real_targets():
    random = np.random.default_rng(0)
    steps = pd.Series(np.repeat(random.uniform(10, 90, 50), 40), CLEAN.index)
    batch = CLEAN.Purity.groupby(T // 40).transform("last")
    return {
        "rounded": CLEAN.assign(Purity=(CLEAN.Purity / 3).round()),
        "a detection limit": CLEAN.assign(Purity=CLEAN.Purity.clip(lower=48)),
        "a dead band": CLEAN.assign(Purity=CLEAN.Purity.mask(abs(CLEAN.Purity - 50) < 2, 50)),
        "a set point": CLEAN.assign(Purity=CLEAN.Ratio, Ratio=CLEAN.Purity),
        "steps that a sensor lags": CLEAN.assign(Purity=steps, Temp=steps.ewm(span=8).mean()),
        "steps that a sensor follows": CLEAN.assign(Purity=steps, Temp=steps * 2),
        "a batch's final result": CLEAN.assign(Purity=batch),
        "remaining life": CLEAN.assign(Purity=70 - T % 70),
        "smooth": CLEAN.assign(Purity=np.sin(T / 300)),
    }


@pytest.mark.parametrize("name", real_targets())
def test_a_target_that_really_rests_keeps_every_row(name):
    assert len(rows_to_fit(words_for(real_targets()[name])).truth) == 2000


@FULL
def test_train_and_evaluate_agree_on_a_held_target():
    printed = command(f"train {words_for(HELD)} --name m --time-budget 1")
    assert "holds each result until the next, so it is left out of 1,901 rows" in printed
    for flags, rows, is_sound in ("", 99, True), ("--keep-held", 2000, False):
        scores = json.loads(command(f"evaluate m data.csv --json {flags}"))["outputs"]["Purity"]
        assert (scores["rows"], scores["mae"] < 0.1) == (rows, is_sound)
