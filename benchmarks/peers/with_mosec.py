"""mosec with dynamic batching, and the shortest wait that it offers."""

from mosec import Server, Worker

from benchmarks.peers import WORKERS, load, predict_together


class Inference(Worker):
    """Serves the network on ONNX Runtime."""

    def __init__(self) -> None:
        super().__init__()
        self.predict = load()

    def forward(self, data: list[dict]) -> list[dict]:
        """Predicts for a batch of requests."""
        return predict_together(self.predict, [request["features"] for request in data])


if __name__ == "__main__":
    server = Server()
    server.append_worker(Inference, WORKERS, max_batch_size=64, max_wait_time=1, route="/predict")
    server.run()
