import numpy as np

from sensorserve.inference.windows import Fleet, Windows


def test_joined_series_have_the_windows_of_each_alone():
    random = np.random.default_rng(0)
    for _ in range(200):
        window, series = int(random.integers(1, 6)), []
        for _ in range(random.integers(1, 5)):
            history, readings = (random.normal(size=(random.integers(n, 7), 2)) for n in (0, 1))
            series.append((history if random.random() < 0.8 else None, readings))
        expected, short = [], []
        for history, readings in series:
            rows = readings if history is None else np.concatenate([history, readings])
            for last in range(len(rows) - len(readings), len(rows)):
                expected.append(rows[np.arange(last + 1 - window, last + 1).clip(0)])
                short.append(last + 1 < window)
        for given in series, Fleet.of(series), list(Fleet.of(series)):
            windows = Windows(given, window)
            np.testing.assert_array_equal(windows.run(lambda x: x, windows.rows), expected)
            assert windows.short.tolist() == short
