"""A predictor averages, stops and marks sentinels as its card says, whatever path it takes."""

import numpy as np
import pytest
from msgspec.structs import replace

from sensorserve import extension
from sensorserve.common.conditions import COMPARISONS
from sensorserve.inference import pipeline
from sensorserve.inference.correction import CorrectionSurface, corrector
from sensorserve.inference.loading.prepare import compile_model
from sensorserve.inference.predictor import Predictor
from sensorserve.inference.request import InferenceRequest
from sensorserve.inference.result import (
    BAD,
    FROZEN,
    GOOD,
    MISSING,
    NOT_RUNNING,
    OUT_OF_RANGE,
    UNCERTAIN,
)
from sensorserve.inference.windows import Fleet
from sensorserve.model.card import (
    Column,
    CorrectionSettings,
    Curve,
    ModelCard,
    SensorLimits,
    Widths,
    running_conditions,
)
from sensorserve.model.running import RunningCondition
from tests.support.recipe import averaging, reactor


@pytest.fixture(scope="module")
def stored(device):
    return reactor()


def compiled(stored, average=0, **changes):
    return compile_model("m", 1, averaging(stored, average, 60, **changes), extension.load("cpu"))


def noise(rows, seed=0):
    return np.random.default_rng(seed).uniform([80, -6, 0], [120, 6, 23], (rows, 3))


def card_of(*names, **fields):
    inputs = [Column(name=name, mean=0, scale=1) for name in names]
    return ModelCard(inputs=inputs, outputs=inputs[:1], **fields)


@pytest.mark.parametrize("window", [2, 7, 64, 83])
def test_a_mean_has_the_same_bits_in_a_series_and_in_a_window(stored, window):
    predictor, rows = compiled(stored, 60 * window).predictor, noise(300)
    rows[np.random.default_rng(1).random(300) < 0.1, 1] = np.nan
    whole = predictor(rows)
    sizes = np.minimum(np.arange(1, 301), window)
    parts = np.concatenate([rows[i + 1 - size : i + 1] for i, size in enumerate(sizes)])
    alone = predictor.predict_series(Fleet.of_uneven_windows(parts, sizes))
    assert alone.means.tobytes() == whole.means.tobytes()
    assert alone.predictions.tobytes() == whole.predictions.tobytes()
    assert predictor(rows[200:], rows[37:200]).means.tobytes() == whole.means[200:].tobytes()
    means = [np.nanmean(rows[i + 1 - sizes[i] : i + 1, 0]) for i in range(300)]
    np.testing.assert_allclose(whole.means[:, 0], means, rtol=1e-14)


@pytest.mark.parametrize("huge", [(1e30, 1), (1.7e308, 1.7e308), (np.inf, -np.inf)])
def test_a_huge_reading_spoils_only_the_windows_that_hold_it(stored, huge):
    predictor, rows = compiled(stored, 360).predictor, noise(30)
    clean = predictor(rows)
    rows[10:12, 1] = huge
    result = predictor(rows)
    assert (result.quality[10:16] == BAD).all()
    assert result.predictions[17:].tobytes() == clean.predictions[17:].tobytes()


def test_a_mean_is_neither_a_sentinel_nor_beyond_the_readings(stored):
    temp = replace(stored.card.inputs[1], max=7.1)
    inputs = [replace(stored.card.inputs[0], max=100.1), temp, stored.card.inputs[2]]
    rows = np.array([[100.1, 6.5, 0], [100.1, 7.5, 0]] * 15)
    result = compiled(stored, 1800, inputs=inputs).predictor(rows)
    assert (result.quality[-1], result.means[-1, 0]) == (GOOD, 100.1)


def test_intervals_and_the_correction_go_by_the_means(stored):
    widths = Widths([0.5], [[Curve(0, [-1, 1], [-1, 1])]], 1.0)
    settings = CorrectionSettings(columns=[0], weights=[1], size=1, memory=1, fast=0, pull=1)
    fields = {"widths": widths, "correction": [settings]}
    averaged, plain = compiled(stored, 360, **fields), compiled(stored, **fields)
    surface = CorrectionSurface(0, points=np.zeros((1, 1)), gains=np.ones(1))

    class Correction(pipeline.NoCorrection):
        correct = staticmethod(corrector(plain.predictor, [surface]))

    rows, corrections = noise(8), {"default": Correction()}.get
    means = np.array([[*rows[i : i + 6, :2].mean(axis=0), rows[i + 5, 2]] for i in range(3)])
    (wanted,) = pipeline.run_batch(plain, [InferenceRequest(means, True)], corrections)
    for count in (1, 2):
        requests = [InferenceRequest(rows[5:], True, history=rows[:5]) for _ in range(count)]
        found = pipeline.run_batch(averaged, requests, corrections)[-1]
        for name in ("predictions", "lower", "upper"):
            np.testing.assert_allclose(getattr(found, name), getattr(wanted, name), atol=1e-6)


@pytest.mark.parametrize(
    ("condition", "is_implied"),
    [
        ("Feed > 50", True),
        ("50 < Feed < 150 and not Temp > 41", True),
        ("Feed != 0 or Temp > 0", True),
        ("Feed > Temp", True),
        ("Feed > 70", False),
        ("Feed != 100", False),
        ("Feed < 90 or Feed > 95", False),
    ],
)
def test_a_row_in_range_is_tested_unless_the_ranges_imply_the_condition(
    stored, condition, is_implied
):
    predictor, tested = compiled(stored, running_when=[condition]).predictor, []
    test = predictor.running.failed_inputs
    predictor.running.failed_inputs = lambda rows: tested.append(rows) or test(rows)
    assert predictor(np.array([[120.0, 1, 2]])).quality == [GOOD]
    assert len(tested) == (not is_implied)
    rows = np.array([[feed, 1, 2] for feed in (65.0, 92, 100)])
    assert (predictor(rows).quality == BAD).sum() == (not is_implied)


def test_a_stopped_row_has_only_its_flag_and_an_undecided_one_is_not_good(stored):
    predictor = compiled(
        stored, running_when=["Feed > 50", "hour < 30"], missing_values=[-5]
    ).predictor
    result = predictor(np.array([[0, 99, 2], [-5, 1, 2], [np.nan, 1, 31], [55, 1, 2], [90, 7, 7]]))
    assert result.quality.tolist() == [BAD, UNCERTAIN, BAD, UNCERTAIN, UNCERTAIN]
    assert np.isnan(result.predictions[:, 0]).tolist() == [True, False, True, False, False]
    assert result.input_flags.tolist() == [
        [NOT_RUNNING, 0, 0],
        [MISSING, 0, 0],
        [0, 0, NOT_RUNNING],
        [OUT_OF_RANGE, 0, 0],
        [0, MISSING, 0],
    ]
    assert predictor(np.array([[90.0, 7, 7]])).input_flags.tolist() == [[0, MISSING, 0]]


def test_a_stop_empties_the_history_of_a_model_with_lags():
    card = card_of("a", window=3, running_when=["a > 0"])
    result = Predictor(card, lambda x: x.sum(axis=1))(np.array([[1.0, 2, 3, 0, 10, 20, 30]]).T)
    np.testing.assert_equal(result.predictions[:, 0], [3, 4, 6, np.nan, 30, 40, 60])
    assert result.short.tolist() == [True, True, False, False, True, True, False]


@pytest.mark.parametrize("seed", range(5))
def test_the_sensor_checks_start_afresh_after_a_stop(seed):
    random = np.random.default_rng(seed)
    card = card_of("a", "b", window=3, sensors=SensorLimits([3, 3], [1.0, 1.0], [4.0, 4.0]))
    rows = np.repeat(random.normal(0, 2, (60, 2)).clip(-4), random.integers(1, 6, 60), axis=0)
    rows[
        stops := np.flatnonzero(np.convolve(random.random(len(rows)) < 0.05, [1] * 5, "same")), 0
    ] = -9
    checked = Predictor(replace(card, running_when=["a > -5"]), None).sensors(None, rows)
    assert not checked.faults[stops].any()
    np.testing.assert_equal(checked.series[1][stops], rows[stops])
    running = np.setdiff1d(np.arange(len(rows)), stops)
    runs = np.split(running, np.flatnonzero(np.diff(running) > 1) + 1)
    apart = [Predictor(card, None).sensors(None, rows[run]) for run in runs]
    np.testing.assert_equal(checked.faults[running], np.concatenate([a.faults for a in apart]))
    np.testing.assert_equal(
        checked.series[1][running], np.concatenate([a.series[1] for a in apart])
    )
    assert FROZEN in checked.faults


def test_a_steady_input_is_never_frozen():
    card = card_of("a", "b", sensors=SensorLimits([2, 2], [None] * 2, [None] * 2))
    card = replace(card, inputs=[replace(card.inputs[0], steady=True), card.inputs[1]])
    assert Predictor(card, None).sensors(np.ones((4, 2)), np.ones((1, 2))).faults.tolist() == [
        [0, FROZEN]
    ]


@pytest.mark.parametrize("sign", COMPARISONS)
@pytest.mark.parametrize("limit", [50.1, 50.2, 50, -0.3])
def test_rounding_to_float32_flips_no_comparison(sign, limit):
    exact = np.array([[limit - 0.001], [limit], [limit + 0.001], [np.nan]])
    for text, sides in (
        (f"a {sign} {limit}", (exact, limit)),
        (f"{limit} {sign} a", (limit, exact)),
    ):
        running, holds = (
            RunningCondition(card_of("a", running_when=[text])),
            COMPARISONS[sign](*sides)[:3, 0],
        )
        for rows in (exact, exact.astype(np.float32).astype(float)):
            verdict = running.test(rows)
            assert (verdict.holds.tolist(), verdict.fails.tolist()) == (
                [*holds, False],
                [*~holds, False],
            )


def test_a_condition_may_test_a_category():
    mode = Column(name="Mode", mean=0, scale=1, type="category", labels=["off", "auto"])
    card = ModelCard(inputs=[mode], outputs=[mode], running_when=["Mode == 'auto'"])
    assert RunningCondition(card).test(np.array([[0.0], [1], [np.nan]])).fails.tolist() == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("a > 1 AND Mode == 'x and y'", ["a > 1"]),
        (
            "(a > 1 and (c < 2 and b < 3)) and (a < 9 or b > 0)",
            ["a > 1", "b < 3", "a < 9 or b > 0"],
        ),
        ("a > 1 and c < 2 or b > 0", []),
        ("not (a > 1 and c < 2)", []),
        ("not a > 1 and c < 2", ["not a > 1"]),
        ("a == 'on'", []),
    ],
)
def test_a_filter_keeps_its_parts_on_the_inputs(text, kept):
    assert running_conditions([text], card_of("a", "b").inputs) == kept


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"running_when": ["c > 1"]}, "running_when does not fit"),
        ({"window": 4097}, "over 4,096 rows"),
        ({"window": 5, "average": 600, "period": 60}, "not the rows that its average covers"),
    ],
)
def test_a_card_whose_recipe_does_not_fit_is_refused(fields, cause):
    with pytest.raises(ValueError, match=cause):
        card_of("a", **fields)
