"""Times tree ensembles on one thread, beside ONNX Runtime, TL2cgen and their own libraries.

The models predict the turbine's NOx from its nine readings, and are timed on a later year's rows.
"""

import argparse
import hashlib
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
import onnxmltools
import onnxruntime
import polars as pl
import skl2onnx
import tl2cgen
import torch
import treelite
import xgboost
from numpy.typing import NDArray
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn.ensemble import RandomForestRegressor

import sensorserve
from benchmarks.timing import hardware, ratio_with_spread, turns
from sensorserve.registry.open import open_model

OURS, BATCHES = "sensorserve", 16
Predict = Callable[[NDArray[Any]], Any]
MODELS: dict[str, Callable[[], Any]] = {
    "LightGBM": partial(lightgbm.LGBMRegressor, n_estimators=300, num_leaves=31, verbose=-1),
    "XGBoost": partial(xgboost.XGBRegressor, n_estimators=300, max_depth=8, learning_rate=0.1),
    "forest": partial(RandomForestRegressor, n_estimators=100, min_samples_leaf=3),
}


def year(folder: Path, number: int) -> tuple[NDArray[np.float32], NDArray[np.float64]]:
    frame = pl.read_csv(folder / f"turbine/gt_{number}.csv", infer_schema_length=None)
    return frame.drop("CO", "NOX").to_numpy(order="c").astype(np.float32), frame["NOX"].to_numpy()


def in_peers_forms(fitted: Any, x: NDArray[np.float32]) -> tuple[Any, Any, Predict]:
    """Returns the model in ONNX and in Treelite, and its own library's fastest predictor."""
    types = [("X", FloatTensorType([None, x.shape[1]]))]
    if isinstance(fitted, lightgbm.LGBMRegressor):
        booster = fitted.booster_
        own: Predict = partial(booster.predict, num_threads=1)
        return (
            onnxmltools.convert_lightgbm(booster, initial_types=types),
            treelite.frontend.from_lightgbm(booster),
            own,
        )
    if isinstance(fitted, xgboost.XGBRegressor):
        booster = fitted.get_booster()
        return (
            onnxmltools.convert_xgboost(fitted, initial_types=types),
            treelite.frontend.from_xgboost(booster),
            booster.inplace_predict,
        )
    return skl2onnx.to_onnx(fitted, x[:1]), treelite.sklearn.import_model(fitted), fitted.predict


def on_onnx_runtime(model: Any) -> Predict:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    run = onnxruntime.InferenceSession(model.SerializeToString(), options).run
    return lambda x: run(None, {"X": x})[0]


def on_tl2cgen(model: Any) -> Predict:
    """Compiles the trees to C. That takes minutes, so the library is kept in build/."""
    library = Path(f"build/tl2cgen/{hashlib.sha256(model.serialize_bytes()).hexdigest()[:16]}.so")
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        tl2cgen.export_lib(model, "gcc", library, {"parallel_comp": 16, "quantize": 1}, nthread=1)
    predictor = tl2cgen.Predictor(library, nthread=1)
    return lambda x: predictor.predict(tl2cgen.DMatrix(x))


def ours(fitted: Any, x: NDArray[np.float32]) -> tuple[Predict, Predict]:
    """Returns the model's network, and what turns rows into its argument."""
    with tempfile.TemporaryDirectory() as folder:
        sensorserve.save(fitted, x[:500], "trees", folder)
        model = open_model(Path(folder), "trees", None)
    assert model.report.ops == ["plan", "tree_ensemble"]
    return model.predictor.run.compiled, lambda rows: torch.from_numpy(
        rows.astype(model.card.input_dtype)
    )


def compare(name: str, options: argparse.Namespace) -> None:
    (x, y), (later, _) = year(options.data, 2011), year(options.data, 2012)
    fitted = MODELS[name](n_jobs=1, random_state=0).fit(x, y)
    in_onnx, in_treelite, own = in_peers_forms(fitted, x)
    peers = {"ONNX Runtime": on_onnx_runtime(in_onnx), "its library": own}
    if name in options.tl2cgen:
        peers["TL2cgen"] = on_tl2cgen(in_treelite)
    dtypes = dict.fromkeys(peers, "float32") | {"TL2cgen": in_treelite.input_type}
    run, as_argument = ours(fitted, x)
    np.testing.assert_allclose(run(as_argument(later))[:, 0], own(later), rtol=1e-5)
    for peer, call in peers.items():  # ONNX rounds the thresholds, which moves a few rows.
        answers = call(later.astype(dtypes[peer])).ravel()
        assert np.isclose(answers, own(later), rtol=1e-5).mean() > 0.95, peer
    for rows in options.rows:
        # The rows change from call to call, so that no branch predictor learns their paths.
        count = max(BATCHES, 1024 // rows)
        batches = later[np.random.default_rng(0).integers(len(later), size=(count, rows))]
        rivals = {OURS: (run, [*map(as_argument, batches)])}
        rivals |= {peer: (call, [*batches.astype(dtypes[peer])]) for peer, call in peers.items()}
        calls = {
            k: partial(lambda f, xs: f(next(xs)), f, cycle(xs)) for k, (f, xs) in rivals.items()
        }
        times = turns(calls, rounds=options.rounds, seconds=0.04)
        ratios = "; ".join(
            f"{peer} {ratio_with_spread(times[peer], times[OURS])}" for peer in peers
        )
        print(f"{name}, {rows:,} rows: {np.median(times[OURS]):,.1f} µs. {ratios}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--tl2cgen", nargs="*", choices=MODELS, default=["LightGBM", "XGBoost"])
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 64, 4096])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    onnxruntime.disable_telemetry_events()
    torch.set_num_threads(1)
    print(f"{hardware('cpu')}. Each peer's time over ours:")
    for name in options.models:
        compare(name, options)


if __name__ == "__main__":
    main()
