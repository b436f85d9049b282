"""Compares requests a second with other servers'. They take turns, and the others are paused."""

import argparse
import json
import signal
import statistics
import tempfile
import time
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import sensorserve
from benchmarks.load import JSON, Result, Running, serve
from benchmarks.stock import onnx_graph, stock_layers
from sensorserve.common import bundle
from sensorserve.model.card import means_and_scales
from sensorserve.model.format.file import read_model
from tests.support.modules import as_if_trained
from tests.support.sequence_models import MODELS

OURS, UNDER_UVICORN, BASELINE = "sensorserve", "sensorserve, plain uvicorn", "FastAPI, ONNX Runtime"
UVICORN = "uvicorn %s:app --host 127.0.0.1 --no-access-log --workers {n} --port {port}"
FASTAPI = UVICORN % "benchmarks.peers.with_fastapi"
SERVERS = {
    OURS: ("sensorserve serve --device cpu --workers {n} --port {port}", ""),
    UNDER_UVICORN: (UVICORN % "sensorserve.main", ""),
    BASELINE: (FASTAPI, "onnx"),
    "FastAPI, eager PyTorch": (FASTAPI, "torch"),
    "mosec": (
        "benchmarks.peers.with_mosec --address 127.0.0.1 --port {port} --log-level error",
        "",
    ),
    "LitServe": ("benchmarks.peers.with_litserve", ""),
    "BentoML": (
        "bentoml serve benchmarks.peers.with_bentoml:Service --host 127.0.0.1 -p {port}",
        "",
    ),
}
MODEL = read_model(bundle.MODELS / "turbine/1.safetensors")
SERVED = "turbine", "gru"


class Case(NamedTuple):
    """One kind of load: the rows in a request, and the number of connections."""

    rows: int
    connections: int
    apart: bool = False  # Whether the headers and the body are written separately.

    def __str__(self) -> str:
        return f"{self.rows:,} row(s), {self.connections} connection(s)" + ", apart" * self.apart


CASES = (Case(1, 1), Case(1, 64), Case(1, 64, apart=True), Case(1000, 8))


def readings(rows: int) -> np.ndarray:
    """Returns typical rows for the shipped model, the same on every call."""
    mean, scale = means_and_scales(MODEL.card.inputs)
    return (mean + scale * np.random.default_rng(0).uniform(-0.5, 0.5, (rows, 9))).round(3)


def body(rows: int) -> bytes:
    """Returns a /predict request with this many rows."""
    return json.dumps({"features": readings(rows).tolist()}).encode()


def export_for_peers(folder: Path) -> None:
    """Writes the shipped model in the formats that the other servers load."""
    np.savez(
        folder / "scaling.npz",
        *means_and_scales(MODEL.card.inputs),
        *means_and_scales(MODEL.card.outputs),
    )
    torch.save(stock_layers(MODEL.network.regressor), folder / "network.pt")
    (folder / "network.onnx").write_bytes(onnx_graph(MODEL.network.regressor))


def post_when_ready(server: Running, route: str, content: bytes) -> Any:
    """Returns the JSON of the first successful response, within a minute."""
    for _ in range(120):
        if (reply := server.client.post(route, content=content, headers=JSON)).is_success:
            break
        time.sleep(0.5)
    return reply.raise_for_status().json()


def check_predictions(server: Running) -> None:
    """Waits until the server responds, and compares its predictions with plain PyTorch's."""
    (mean, scale), (output_mean, output_scale) = map(
        means_and_scales, (MODEL.card.inputs, MODEL.card.outputs)
    )
    for rows in (1, 1000):
        predictions = post_when_ready(server, "/predict", body(rows))
        x = torch.from_numpy((readings(rows) - mean) / scale).float()
        expected = (
            stock_layers(MODEL.network.regressor)(x).detach().numpy() * output_scale + output_mean
        )
        predictions = predictions["predictions"] if isinstance(predictions, dict) else predictions
        np.testing.assert_allclose(predictions, expected, rtol=1e-4, atol=1e-4)


def compare_servers(servers: dict[tuple[str, int], Running], rounds: int, seconds: int) -> None:
    """Loads each server in turn with every case, and prints the table of median rates."""
    results: dict[tuple, list[Result]] = {}
    for _ in range(rounds):
        for key, server in servers.items():
            server.signal(signal.SIGCONT)
            for case in CASES:
                load = server.load_apart if case.apart else server.load
                result = load(body(case.rows), case.connections, seconds)
                results.setdefault((key, case), []).append(result)
                server.client.post("/predict", content=body(1), headers=JSON)  # Its queue drains.
            server.signal(signal.SIGSTOP)
    cases = " | ".join(map(str, CASES))
    print(f"| Server | Workers | {cases} | Median and p99 at 64, ms | Failed |\n|{' --- |' * 8}")
    for key in servers:
        runs = [results[key, case] for case in CASES]
        rates = " | ".join(f"{statistics.median(r.rate for r in run):,.0f}" for run in runs)
        median = statistics.median(r.median_ms for r in runs[1])
        p99 = statistics.median(r.p99_ms for r in runs[1])
        failed = sum(r.failed for run in runs for r in run)
        print(f"| {key[0]} | {key[1]} | {rates} | {median:.1f}, {p99:.1f} | {failed} |")
    for name, case in product((OURS, UNDER_UVICORN), CASES):
        if {(name, 1), (BASELINE, 1)} <= servers.keys():
            pairs = zip(results[(name, 1), case], results[(BASELINE, 1), case], strict=True)
            print(f"{name} against {BASELINE}, {case}: {describe_ratios(pairs)}")


def describe_ratios(pairs: Iterable[tuple[Result, Result]]) -> str:
    """Returns the median and the range of the rates' ratios, taken round by round."""
    ratios = [first.rate / second.rate for first, second in pairs]
    return f"{statistics.median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f})"


def time_named_rows(server: Running, rounds: int, seconds: int) -> None:
    """Prints how much longer rows take by name than by position."""
    names = [column.name for column in MODEL.card.inputs]
    rows = [dict(zip(names, row, strict=True)) for row in readings(1000).tolist()]
    bodies = body(1000), json.dumps({"features": rows}).encode()
    pairs = [tuple(server.load(text, 8, seconds) for text in bodies) for _ in range(rounds)]
    failed = sum(result.failed for pair in pairs for result in pair)
    print(
        f"1,000 rows by name take as long as by position: {describe_ratios(pairs)}, {failed} failed"
    )


def time_binary_tensors(server: Running, seconds: int) -> None:
    """Prints the rows a second that binary /v2 tensors reach."""
    for rows in (1000, 8192):
        data = readings(rows).astype("<f4").tobytes()
        tensor = {"name": "features", "datatype": "FP32", "shape": [rows, 9]}
        inputs = [tensor | {"parameters": {"binary_data_size": len(data)}}]
        text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
        header = {"Inference-Header-Content-Length": str(len(text))}
        result = server.load(text + data, 8, seconds, "/v2/models/turbine/infer", **header)
        rate = result.rate * rows / 1e6
        print(f"Binary tensors of {rows:,} rows: {rate:.2f} million rows/s, {result.failed} failed")


def time_during_diagnostics(server: Running, seconds: int) -> None:
    """Prints the share of the throughput that is left while the diagnostics run."""
    quiet = server.load(body(1), 64, seconds)
    with ThreadPoolExecutor(1) as pool:
        rerun = pool.submit(server.client.post, "/health/ops")
        busy = [server.load(body(1), 64, seconds) for _ in range(4)]
        assert not rerun.done(), "the diagnostics ended before the load did"
    share, failed = min(r.rate for r in busy) / quiet.rate, sum(r.failed for r in busy)
    print(f"During diagnostics, at worst: {share:.0%} of the throughput, {failed} failed")


def window_requests(window: np.ndarray) -> dict[str, tuple[str, bytes]]:
    """Returns the route and the body of each way to send one window. The peer takes the first."""
    rows = window.tolist()
    tensor = {"name": "features", "datatype": "FP32", "shape": [1, *window.shape]}
    requests = {
        "a window": ("/predict", {"features": [rows]}),
        "a row and its history": ("/predict", {"features": rows[-1], "history": rows[:-1]}),
        "a window, in /v2": (
            "/v2/models/gru/infer",
            {"inputs": [tensor | {"data": window.ravel().tolist()}]},
        ),
    }
    return {form: (route, json.dumps(sent).encode()) for form, (route, sent) in requests.items()}


def export_gru(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """Writes the GRU for both servers. Returns a window, and plain PyTorch's answer to it."""
    make, shape = MODELS["GRU"]
    torch.manual_seed(0)
    module, example = as_if_trained(make()), torch.randn(8, *shape)
    sensorserve.save(module, example, "gru", folder / "models")
    np.savez(folder / "scaling.npz", 0, 1, 0, 1)
    any_rows = {"input_names": ["x"], "dynamic_axes": {"x": {0: "rows"}}}
    with warnings.catch_warnings(action="ignore"):  # The exporter warns of its own internals.
        torch.onnx.export(module, (example,), folder / "network.onnx", **any_rows, dynamo=False)
    window = example[0].double().numpy().round(3)
    return window, module(torch.from_numpy(window).float()[None]).detach().numpy()


def compare_on_windows(rounds: int, seconds: int) -> None:
    """Loads one worker of ours and of the baseline with one window of the GRU in each request."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        window, expected = export_gru(folder)
        requests, servers = window_requests(window), {}
        forms = {OURS: list(requests), BASELINE: list(requests)[:1]}
        for name, (command, engine) in ((name, SERVERS[name]) for name in forms):
            env = {"PEER_FOLDER": folder, "PEER_ENGINE": engine, "PEER_WINDOWS": 1}
            server = stack.enter_context(serve(command.replace("{n}", "1"), folder, **env))
            for route, content in map(requests.get, forms[name]):
                reply = post_when_ready(server, route, content)
                found = reply.get("predictions") or [reply["outputs"][0]["data"]]
                np.testing.assert_allclose(found, expected, atol=1e-5)
                assert reply.get("quality", ["good"]) == ["good"]
            if name == OURS:
                assert server.client.get("/health/ops").json()["status"] == "ok"
            server.load(requests["a window"][1], 64, 1)
            server.signal(signal.SIGSTOP)
            servers[name] = server
        results: dict[tuple[str, str, int], list[Result]] = {}
        for _, (name, server) in product(range(rounds), servers.items()):
            server.signal(signal.SIGCONT)
            for form, connections in product(forms[name], (1, 64)):
                route, content = requests[form]
                result = server.load(content, connections, seconds, route)
                results.setdefault((name, form, connections), []).append(result)
                server.client.post(route, content=content, headers=JSON)  # Its queue drains.
            server.signal(signal.SIGSTOP)
    print(f"| Server | One GRU request | Connections | Requests/s | Against {BASELINE} | Failed |")
    print(f"|{' --- |' * 6}")
    for (name, form, connections), run in results.items():
        pairs = zip(run, results[BASELINE, "a window", connections], strict=True)
        ratio = describe_ratios(pairs) if name == OURS else ""
        rate, failed = statistics.median(r.rate for r in run), sum(r.failed for r in run)
        print(f"| {name} | {form} | {connections} | {rate:,.0f} | {ratio} | {failed} |")


def compare_on_rows(options: argparse.Namespace) -> None:
    """Starts the chosen servers on the shipped model, and runs every measurement of it."""
    names = [name for name in SERVERS if OURS in name or any(p in name for p in options.peers)]
    with ExitStack() as stack:
        folder, servers = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        export_for_peers(folder)
        env = {"PEER_FOLDER": folder, "BENTOML_HOME": folder, "BENTOML_DO_NOT_TRACK": True}
        for name, count in ((name, count) for name in names for count in options.workers):
            if name == UNDER_UVICORN and count > 1:
                continue
            command, engine = SERVERS[name]
            starting = serve(
                command.replace("{n}", str(count)),
                folder,
                PEER_ENGINE=engine,
                PEER_WORKERS=count,
                **env,
            )
            server = servers[name, count] = stack.enter_context(starting)
            check_predictions(server)
            if OURS in name:
                assert server.client.get("/health/ops").json()["status"] == "ok"
            server.load(body(1), 64, 2)  # A warm-up, which also lets the other workers start.
            server.signal(signal.SIGSTOP)
        compare_servers(servers, options.rounds, options.seconds)
        ours = servers[OURS, options.workers[0]]
        ours.signal(signal.SIGCONT)
        time_named_rows(ours, options.rounds, options.seconds)
        time_binary_tensors(ours, options.seconds)
        time_during_diagnostics(ours, options.seconds)


def main() -> None:
    """Runs the measurements of the chosen models."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", nargs="*", default=[""], help="parts of their names")
    parser.add_argument("--models", nargs="+", choices=SERVED, default=SERVED)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=2)
    options = parser.parse_args()
    if "turbine" in options.models:
        compare_on_rows(options)
    if "gru" in options.models:
        compare_on_windows(options.rounds, options.seconds)


if __name__ == "__main__":
    main()
