"""Servers to compare with. Each takes {"features": rows} and returns {"predictions": rows}.

They run the network in PEER_FOLDER, and all but one use ONNX Runtime, its fastest stock engine.
They do no range checks, and compute no quality.
"""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

Predict = Callable[[list[list[float]]], list[list[float]]]
WORKERS = int(os.environ.get("PEER_WORKERS", "1"))
PORT = int(os.environ.get("PEER_PORT", "8000"))


def load(engine: str = "onnx") -> Predict:
    """Returns a function that scales rows and runs the network, on `onnx` or on `torch`."""
    folder = Path(os.environ["PEER_FOLDER"])
    mean, scale, output_mean, output_scale = np.load(folder / "scaling.npz").values()
    if engine == "torch":
        import torch

        torch.set_num_threads(1)
        network = torch.load(folder / "network.pt", weights_only=False)  # This run wrote it.

        @torch.inference_mode()
        def run(x: np.ndarray) -> np.ndarray:
            return network(torch.from_numpy(x)).numpy()
    else:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(folder / "network.onnx", options)

        def run(x: np.ndarray) -> np.ndarray:
            return session.run(None, {"x": x})[0]

    def predict(rows: list[list[float]]) -> list[list[float]]:
        x = ((np.array(rows) - mean) / scale).astype(np.float32)
        return (run(x) * output_scale + output_mean).tolist()

    return predict


def predict_together(predict: Predict, requests: list[list[list[float]]]) -> list[dict]:
    """Predicts for a batch of requests in one call, and returns a response for each."""
    predictions, first, responses = predict([row for rows in requests for row in rows]), 0, []
    for rows in requests:
        responses.append({"predictions": predictions[first : first + len(rows)]})
        first += len(rows)
    return responses
