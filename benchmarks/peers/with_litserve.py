"""LitServe with a short batching wait, and its fast queue."""

import litserve

from benchmarks.peers import PORT, WORKERS, load, predict_together


class Api(litserve.LitAPI):
    """Serves the network on ONNX Runtime."""

    def setup(self, device: str) -> None:
        """Loads the network."""
        self.run = load()

    def decode_request(self, request: dict) -> list:
        """Returns a request's rows."""
        return request["features"]

    def batch(self, inputs: list) -> list:
        """Leaves the batch as a list, since requests differ in length."""
        return inputs

    def predict(self, inputs: list) -> list[dict]:
        """Predicts for a batch of requests."""
        return predict_together(self.run, inputs)


if __name__ == "__main__":
    api = Api(max_batch_size=64, batch_timeout=0.001)
    server = litserve.LitServer(api, accelerator="cpu", workers_per_device=WORKERS, fast_queue=True)
    server.run(host="127.0.0.1", port=PORT, log_level="warning", generate_client_file=False)
