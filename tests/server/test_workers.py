"""Several workers on one port, from their start to their end."""

import contextlib
import json
import os
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from sensorserve.common import bundle
from sensorserve.registry.folder import add_version
from sensorserve.serving.worker import Worker
from tests.support.models import small_model
from tests.support.postgres import Postgres
from tests.support.server import READING, SENSORSERVE, Raw, Server, eventually, request_bytes, run


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as postgres:
        yield postgres


@pytest.fixture(scope="module")
def server(tmp_path_factory, device, postgres):
    flags = "--workers", 2, "--database", postgres.url
    with Server(tmp_path_factory.mktemp("workers"), *flags) as server:
        yield server


def workers_of(server):
    return psutil.Process(server.process.pid).children()


def answering(server, count=40):
    """Which workers answer new connections, by the first part of their request ids."""
    answers = [Raw(server, request_bytes(READING)).answer() for _ in range(count)]
    assert {status for status, *_ in answers} == {200}
    return {headers["x-request-id"].partition("-")[0] for _, headers, _ in answers}


def test_both_answer_and_their_metrics_are_summed(server):
    def counts():
        return [
            server.metric("requests_total", route="/predict", status="200"),
            server.metric("request_seconds_count", route="/predict"),
            server.metric("rows_total", model="turbine", quality="good"),
        ]

    expected = [count + 40 for count in counts()]
    assert len(answering(server)) == 2
    eventually(lambda: counts() == expected)


@pytest.mark.full
def test_they_share_one_diagnostics_run(server):
    def report(_):
        return Raw(server, b"GET /health/ops HTTP/1.1\r\n\r\n").answer()[2]

    server.resume_diagnostics()
    with ThreadPoolExecutor(12) as pool:
        found = pool.map(report, range(12))  # Each worker adds its own models' figures, at the end.
        assert len({each.partition(b',"models":')[0] for each in found}) == 1
    assert server.log.count("Diagnostics: ok") == 1
    assert server.metric("op_passed", op="relu") == 2  # Its two checks.


def predictions(server):
    """The different answers that new connections get."""
    return {Raw(server, request_bytes(READING)).answer()[2] for _ in range(30)}


def test_lab_values_reach_every_worker_and_outlast_the_database(server, postgres):
    def observe():
        body = {"features": READING, "measured": {"NOX": 62}}
        return server.post("/models/turbine/observations", json=body)

    def database():
        return {
            json.loads(Raw(server, b"GET /health HTTP/1.1\r\n\r\n").answer()[2])["database"]
            for _ in range(20)
        }

    observe().raise_for_status()
    time.sleep(1)
    (corrected,) = predictions(server)
    assert "raw" in json.loads(corrected)
    postgres.stop()
    eventually(lambda: database() == {False})
    refused = observe()
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert "hunter2" not in refused.text + server.get("/health").text + server.log
    (server.folder / "models/turbine").mkdir(parents=True)
    shutil.copy(
        bundle.MODELS / "turbine/1.safetensors",
        second := server.folder / "models/turbine/2.safetensors",
    )
    eventually(lambda: server.log.count("turbine version 2 matches") == 2)
    time.sleep(0.5)
    assert predictions(server) == {corrected}  # The new version waits for its offsets.
    assert server.get("/health/ready").status_code == 200
    postgres.start()
    eventually(lambda: database() == {True})
    eventually(lambda: predictions(server) == {corrected.replace(b'"1"', b'"2"')})
    second.unlink()
    observe().raise_for_status()
    eventually(lambda: {json.loads(each)["version"] for each in predictions(server)} == {"1"})
    assert len(server.get("/models/turbine/observations").json()["observations"]) == 2


@pytest.mark.full
def test_a_dead_worker_is_replaced_and_its_counts_stay(server):
    server.get("/health/ops")
    # A fresh start would default to this model.
    add_version(server.folder / "models", "kiln", small_model())
    before, rows = answering(server), server.metric("rows_total")
    workers_of(server)[0].kill()
    eventually(lambda: "ended with status -9" in server.log)
    assert len(answering(server)) == 1
    with contextlib.suppress(httpx.TransportError):
        server.get("/health")  # This connection may have been to the dead one.
    eventually(lambda: server.metric("rows_total") == rows + 40)
    eventually(lambda: answering(server, 4) - before)
    assert server.log.count("Diagnostics:") == 1
    eventually(lambda: len(predictions(server)) == 1)


def test_a_services_life_from_claiming_its_port_to_sigterm(tmp_path, device):
    """One test, since each part needs a service of its own and starting one is slow."""
    shutil.copytree(bundle.MODELS / "turbine", tmp_path / "models/turbine")
    (tmp_path / "models/turbine/1.safetensors").rename(tmp_path / "models/turbine/7.safetensors")
    starting = Server(tmp_path, "--workers", 2)
    eventually(lambda: len(workers_of(starting)) == 2)  # They take seconds to listen.
    port = workers_of(starting)[0].environ()["SENSORSERVE_PORT"]
    second = run(*SENSORSERVE, "serve", "--port", port, "--workers", 2, check=False)
    with starting as server:
        assert "Address already in use" in second.stderr
        a_replacement_serves_no_other_model_and_makes_no_other_database(server)
        sigterm_answers_every_accepted_request(server)


def a_replacement_serves_no_other_model_and_makes_no_other_database(server):
    def observe():
        body = json.dumps({"features": READING, "measured": {"NOX": 62}, "asset": "a"})
        head = f"POST /models/turbine/observations HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n"
        return Raw(server, (head + body).encode()).answer()[0]

    (own,) = predictions(server)
    assert observe() == 200
    for each in server.folder.glob("sensorserve.db*"):
        each.unlink()
    (server.folder / "models").rename(server.folder / "away")
    workers_of(server)[0].kill()
    eventually(lambda: "There is no model to serve" in server.log)
    assert (predictions(server), json.loads(own)["version"]) == ({own}, "7")
    (server.folder / "away").rename(server.folder / "models")
    eventually(lambda: len(answering(server)) == 2)
    assert {observe() for _ in range(20)} == {503}
    (replacements,) = map(json.loads, predictions(server) - {own})  # It never saw the lab values.
    assert replacements["predictions"] == json.loads(own)["predictions"]
    assert (replacements["version"], replacements["flags"][0]["code"]) == ("7", "uncorrected")


def sigterm_answers_every_accepted_request(server):
    request, workers = request_bytes(READING), workers_of(server)
    cuts = [10, len(request) - 5] * 50  # In the headers, and in the body.
    connections = [Raw(server, request[:cut]) for cut in cuts]
    assert len(answering(server)) == 2  # By now they have read what came before.
    server.process.send_signal(signal.SIGTERM)

    def closed():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.port))

    eventually(closed)
    for connection, cut in zip(connections, cuts, strict=True):
        connection.send(request[cut:])
    assert [connection.answer()[0] for connection in connections] == [200] * 100
    assert server.process.wait(60) == 0
    assert not any(worker.is_running() for worker in workers)


@pytest.mark.full
def test_four_cold_workers_make_one_build_and_end_with_their_supervisor(tmp_path):
    with Server(tmp_path, "--workers", 4, "--cache-dir", tmp_path / "cache") as server:
        assert server.log.count("Building lib") == 1
        assert len(answering(server, 100)) == 4
        workers = workers_of(server)
        server.process.kill()
        eventually(lambda: not any(w.is_running() and w.status() != "zombie" for w in workers))


@pytest.mark.full
def test_a_start_after_a_killed_build_serves(tmp_path):
    first = Server(tmp_path, "--cache-dir", tmp_path / "cache")
    eventually(lambda: "[1/" in first.log)
    for process in [
        psutil.Process(first.process.pid),
        *psutil.Process(first.process.pid).children(True),
    ]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    first.process.wait()
    with Server(tmp_path, "--cache-dir", tmp_path / "cache") as server:
        assert server.get("/health").json()["backend"].startswith("cpu-")
        assert server.predict(READING).status_code == 200


@pytest.mark.full
def test_workers_that_cannot_start_end_the_service(tmp_path):
    flags = "--port", 0, "--workers", 2, "--default-model", "kiln"
    done = run(*SENSORSERVE, "serve", *flags, cwd=tmp_path, check=False)
    assert (done.returncode, "'kiln' is not among" in done.stderr) == (1, True)


def test_cores_and_gpus_are_dealt_out(monkeypatch):
    workers, seen = [Worker(index, 3, Path(), 0) for index in range(3)], []
    assert [[worker.share(cpus) for worker in workers] for cpus in (2, 8)] == [[1, 1, 1], [3, 3, 2]]
    for worker in workers:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a, GPU-b")
        worker.take_gpu(2)
        seen.append(os.environ["CUDA_VISIBLE_DEVICES"])
    assert seen == ["GPU-a", "GPU-b", "GPU-a"]
