"""BentoML with adaptive batching. A batchable route returns the bare list of rows."""

import bentoml

from benchmarks.peers import WORKERS, load


@bentoml.service(workers=WORKERS, logging={"access": {"enabled": False}})
class Service:
    """Serves the network on ONNX Runtime."""

    def __init__(self) -> None:
        self.run = load()

    @bentoml.api(batchable=True, max_batch_size=8192)
    def predict(self, features: list[list[float]]) -> list[list[float]]:
        """Predicts for the rows that BentoML has batched."""
        return self.run(features)
