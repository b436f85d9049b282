"""What `save` learns from an example, a scaler and its other options."""

import numpy as np
import pandas
import pytest
import torch
from sklearn import decomposition, preprocessing
from torch import nn

import sensorserve
from sensorserve.convert.example import described, scaled_example, with_scaler
from sensorserve.errors import SensorserveError
from sensorserve.inference.result import BAD, GOOD, MISSING, OUT_OF_RANGE, UNCERTAIN
from sensorserve.model.card import plain_columns
from sensorserve.registry.open import open_model
from sensorserve.registry.release_record import read_release
from tests.support.modules import Function

READINGS = np.random.default_rng(0).normal([850, 1013, 0.002], [40, 8, 0.0005], (200, 3))
FRAME = pandas.DataFrame(READINGS, columns=["T", "P", "leak"])


def saved(folder, module, example, **options):
    sensorserve.save(module, torch.tensor(example, dtype=torch.float32), "m", folder, **options)
    return open_model(folder, "m", None).predictor


def test_twenty_rows_give_limits_that_flag_a_sentinel_and_no_ordinary_reading(tmp_path):
    predictor = saved(tmp_path, nn.Linear(3, 1), READINGS[:20])
    assert not predictor(np.concatenate([READINGS, READINGS * 2, READINGS * 0])).quality.any()
    result = predictor(np.where(np.eye(3), -999, READINGS[:3]))
    assert result.quality.tolist() == [UNCERTAIN] * 3
    assert (result.input_flags == np.eye(3) * OUT_OF_RANGE).all()


@pytest.mark.parametrize("rows", [READINGS[:19], np.zeros((50, 3))], ids=["too few", "all alike"])
def test_an_example_that_shows_too_little_gives_no_limits(rows):
    columns = described(plain_columns("x", 3), torch.from_numpy(rows))
    assert {(column.min, column.max) for column in columns} == {(None, None)}


def test_a_scaler_runs_before_the_module_and_names_the_inputs(tmp_path):
    scaler, module = preprocessing.StandardScaler().fit(FRAME), nn.Linear(3, 2)
    predictor = saved(tmp_path, module, scaler.transform(FRAME), scaler=scaler)
    assert predictor.inputs == ["T", "P", "leak"]
    result = predictor(READINGS)
    expected = module(torch.tensor(scaler.transform(FRAME), dtype=torch.float32)).detach()
    np.testing.assert_allclose(result.predictions, expected, atol=1e-5)
    assert not result.quality.any()


SCALERS = [
    preprocessing.StandardScaler(),
    preprocessing.StandardScaler(with_mean=False),
    preprocessing.MinMaxScaler((-1, 1)),
    preprocessing.MinMaxScaler(),
    preprocessing.RobustScaler(),
    preprocessing.MaxAbsScaler(),
]


@pytest.mark.parametrize("scaler", SCALERS, ids=str)
def test_each_linear_scaler_with_an_example_in_either_units(scaler):
    scaled = scaler.fit(READINGS).transform(READINGS)
    columns = with_scaler(plain_columns("x", 3), scaler)
    for example in scaled, READINGS:
        found = scaled_example(torch.from_numpy(example), columns, [])
        np.testing.assert_allclose(found, scaled, atol=1e-9)


REFUSED = {
    "clipping": (preprocessing.MinMaxScaler(clip=True).fit(READINGS), "more than shift and scale"),
    "quantiles": (preprocessing.QuantileTransformer(n_quantiles=9).fit(READINGS), "more than"),
    "not fitted": (preprocessing.StandardScaler(), "must be a fitted"),
    "too narrow": (preprocessing.StandardScaler().fit(READINGS[:, :1]), "has 1 columns, but 3"),
    "another order": (preprocessing.StandardScaler().fit(FRAME[["P", "T", "leak"]]), "order"),
    "another order, and one renamed": (
        preprocessing.StandardScaler().fit(FRAME.set_axis(["P", "T", "drip"], axis=1)),
        "order",
    ),
    "series in another order": ((FRAME.mean()[::-1], FRAME.std()[::-1]), "order"),
    "a rotation": (decomposition.PCA().fit(READINGS), "more than shift and scale"),
    "a scale of 0": (([1, 2, 3], [1, 0, 1]), "scales above 0"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_scaler_that_cannot_be_applied_is_refused(tmp_path, case):
    scaler, words = REFUSED[case]
    with pytest.raises(SensorserveError, match=words):
        saved(tmp_path, nn.Linear(3, 1), READINGS, scaler=scaler, inputs=FRAME.columns)


def test_a_module_that_handles_nan_gets_it(tmp_path):
    module = Function(lambda x: torch.where(x[:, :1].isnan(), 100, x[:, :1]) + x[:, 1:])
    example = [[1, 2], [np.nan, 3], [-999, 4]]
    predictor = saved(tmp_path, module, example, fill_missing=False, missing=[-999])
    result = predictor(np.array([[1, 2], [np.nan, 2], [-999, 2], [1, np.nan]]))
    np.testing.assert_array_equal(result.predictions[:, 0], [3, 102, 102, np.nan])
    assert result.quality.tolist() == [GOOD, UNCERTAIN, UNCERTAIN, BAD]
    assert result.input_flags[1].tolist() == [MISSING, 0]


def test_a_staged_version_does_not_go_live(tmp_path):
    for stage in False, True:
        sensorserve.save(nn.Linear(1, 1), torch.ones(1, 1), "m", tmp_path, stage=stage)
    assert open_model(tmp_path, "m", None).version == "1"
    assert read_release(tmp_path, "m").log[-1].version == 2


def test_a_sentinel_may_be_one_columns(tmp_path):
    names = {"inputs": ["a", "b"], "outputs": ["y"]}
    module, example = nn.Linear(2, 1), READINGS[:5, :2]
    predictor = saved(tmp_path, module, example, missing={"b": 0, "y": [-999]}, **names)
    assert predictor(np.array([[0.0, 1], [1, 0]])).input_flags.tolist() == [[0, 0], [0, MISSING]]
    assert predictor.card.outputs[0].missing_values == [-999]
    with pytest.raises(SensorserveError, match="`missing` names 'c'"):
        saved(tmp_path, module, example, missing={"c": [0]}, **names)
