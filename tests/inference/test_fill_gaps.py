import numpy as np

from sensorserve.common.missing import mark_missing
from sensorserve.inference.scaling import fill_gaps


def test_a_gap_gets_its_conditional_mean_whatever_the_batch():
    random = np.random.default_rng(0)
    mixing = random.normal(size=(6, 6))
    covariance = mixing @ mixing.T + np.eye(6)
    rows = random.normal(size=(200, 6)).astype(np.float32)
    rows[random.random(rows.shape) < 0.3] = np.nan
    fill_gaps(together := rows.copy(), precision := np.linalg.inv(covariance))
    for row, filled in zip(rows, together, strict=True):
        gap = np.isnan(row)
        expected = covariance[gap][:, ~gap] @ np.linalg.solve(covariance[~gap][:, ~gap], row[~gap])
        np.testing.assert_allclose(filled[gap], expected, atol=1e-5)
        fill_gaps(alone := row[None].copy(), precision)
        assert alone.tobytes() == filled.tobytes()


def test_a_sentinel_is_found_after_rounding_to_float32():
    values = np.array([-999.9, np.float32(-999.9), -999.8])
    assert np.isnan(mark_missing(values, [-999.9])).tolist() == [True, True, False]
